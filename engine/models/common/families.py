"""The model families. One decoder serves them all; a family says only how it differs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ....reference.ops.activation import SILU, ClampedSwiGLU
from ....registry import UnsupportedError

#: Reads a setting from the family's transformers config.
Setting = Callable[[Any], Any]


def _each(*parts: str) -> tuple[str, ...]:
    return tuple(f"experts.{{}}.{part}.weight" for part in parts)


_EACH = _each("gate_proj", "up_proj", "down_proj")
_STACKED = "experts.gate_up_proj", "experts.down_proj"


@dataclass(frozen=True)
class MoeNames:
    """The ways that checkpoints name an MoE block's tensors, below the layer.

    Writers mix them freely. The first of each is the family's original one.
    """

    blocks: tuple[str, ...] = ("mlp",)
    routers: tuple[str, ...] = ("gate",)
    #: Either (gate_up, down), each with all experts, or (gate, up, down) with "{}" for the expert.
    experts: tuple[tuple[str, ...], ...] = (_EACH, _STACKED)
    #: Whether gate and up rows alternate, and unquantized matrices are stored transposed.
    interleaved: bool = False


@dataclass(frozen=True)
class Family:
    qkv_bias: Setting = lambda config: False
    out_bias: Setting = lambda config: False
    #: Of the MLPs and the experts, and of the routers too.
    mlp_bias: Setting = lambda config: False
    qk_norm: bool = False
    #: Whether each head has a learnt score that joins its softmax.
    sinks: bool = False
    activation: Setting = lambda config: SILU
    #: The values of quant_method whose names for its tensors are known.
    quant_methods: tuple[str, ...] = ("compressed-tensors", "fp8", "awq", "gptq")
    #: Whether `sliding_window` applies: to the layers that `layer_types` marks, or else to all.
    sliding: bool = False
    #: Whether Granite's four multipliers apply.
    multipliers: bool = False
    moe_names: MoeNames = MoeNames()
    is_moe_layer: Callable[[Any, int], bool] = lambda config, layer: False
    expert_width: Setting = lambda config: config.intermediate_size
    renormalize: Setting = lambda config: True
    #: Matches the tensors that have no part in the logits: RoPE's tables, which follow from the
    #: config, and the value head that reinforcement learning leaves behind.
    harmless_tensors: str = r".*\.rotary_emb\.(inv_freq|cos_cached|sin_cached)|v_head\..*"


def _attention_bias(config: Any) -> bool:
    return bool(config.attention_bias)


FAMILIES = {
    "llama": Family(_attention_bias, _attention_bias, mlp_bias=lambda config: config.mlp_bias),
    "mistral": Family(sliding=True),
    "qwen2": Family(qkv_bias=lambda config: True, sliding=True),
    "qwen3": Family(_attention_bias, _attention_bias, qk_norm=True, sliding=True),
    "qwen3_moe": Family(
        _attention_bias,
        _attention_bias,
        qk_norm=True,
        sliding=True,
        is_moe_layer=lambda config, layer: (
            config.num_local_experts > 0
            and layer not in config.mlp_only_layers
            and (layer + 1) % config.decoder_sparse_step == 0
        ),
        expert_width=lambda config: config.moe_intermediate_size,
        renormalize=lambda config: config.norm_topk_prob,
    ),
    "mixtral": Family(
        sliding=True,
        moe_names=MoeNames(
            blocks=("block_sparse_moe", "mlp"), experts=(_each("w1", "w3", "w2"), _EACH, _STACKED)
        ),
        is_moe_layer=lambda config, layer: True,
    ),
    "granitemoe": Family(
        _attention_bias,
        _attention_bias,
        multipliers=True,
        moe_names=MoeNames(
            blocks=("block_sparse_moe",),
            routers=("router.layer", "router"),
            experts=(("input_linear.weight", "output_linear.weight"), _EACH, _STACKED),
        ),
        is_moe_layer=lambda config, layer: True,
    ),
    "gpt_oss": Family(
        _attention_bias,
        _attention_bias,
        mlp_bias=lambda config: True,
        sinks=True,
        activation=lambda config: ClampedSwiGLU(
            getattr(config, "swiglu_limit", ClampedSwiGLU.limit),
            getattr(config, "swiglu_alpha", ClampedSwiGLU.alpha),
        ),
        quant_methods=("mxfp4",),
        sliding=True,
        moe_names=MoeNames(routers=("router",), experts=(_STACKED,), interleaved=True),
        is_moe_layer=lambda config, layer: True,
    ),
}


def family_of(raw_config: dict[str, Any]) -> Family:
    model_type, architectures = raw_config.get("model_type"), raw_config.get("architectures") or []
    if not isinstance(model_type, str):
        raise ValueError("config.json has no model_type")
    causal = not architectures or any(str(name).endswith("ForCausalLM") for name in architectures)
    if model_type not in FAMILIES or not causal:
        raise UnsupportedError(
            f"architecture {', '.join(map(str, architectures)) or model_type} (model_type "
            f"{model_type!r}) is not supported; these causal LMs are: {', '.join(FAMILIES)}"
        )
    return FAMILIES[model_type]
