"""Each of llama.cpp's architectures as a family's config, and what its converter did to tensors.

A config is complete: it has every key that the family reads. Where GGUF has no key for a setting,
the value is the one that llama.cpp assumes.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from gguf import ExpertGatingFuncType as Gating

from ....registry import UnsupportedError
from ..settings import errors_in, shown
from . import transforms
from .header import Header
from .keys import MOST_EXPERTS, MOST_HEAD_DIM, MOST_HEADS, Keys
from .rope import MOST_POSITIONS, read_rope
from .transforms import Config, Undo

_FULL, _SLIDING, _LINEAR = "full_attention", "sliding_attention", "linear_attention"
_KV_HEADS, _WINDOW = "attention.head_count_kv", "attention.sliding_window"
_EPS = "attention.layer_norm_rms_epsilon"
_GEMMA_3_27B_LAYERS = 62


def _usual(k: Keys, model_type: str, *, rope: bool = True) -> Config:
    hidden, heads = k.size("embedding_length"), k.size("attention.head_count", most=MOST_HEADS)
    head_dim = k.size("attention.key_length", hidden // heads, MOST_HEAD_DIM)
    k.one_of("attention.value_length", head_dim)
    return _basics(k, model_type) | {
        "num_key_value_heads": k.size(_KV_HEADS, heads, MOST_HEADS),
        "head_dim": head_dim,
        "rope_parameters": read_rope(k, head_dim) if rope else None,
        "attention_bias": k.has("attn_q.bias") or k.has("attn_qkv.bias"),
        "mlp_bias": k.has("ffn_down.bias"),
        "sliding_window": k.count(_WINDOW, MOST_POSITIONS) or None,
    }


def _basics(k: Keys, model_type: str) -> Config:
    k.one_of("attention.causal", True)
    k.one_of("pooling_type", 0)
    k.harmless("vocab_size", "tensor_data_layout")  # the embedding's shape says one; a note
    # These are about images.
    k.harmless("rope.dimension_sections", "rope.section_order", "deepstack_mapping")
    k.harmless(*(name for name in k.names() if name.startswith(("vision.", "mm."))))
    return {
        "model_type": model_type,
        "num_hidden_layers": k.layers,
        "max_position_embeddings": k.size("context_length", most=MOST_POSITIONS),
        "hidden_size": k.size("embedding_length"),
        "num_attention_heads": k.size("attention.head_count", most=MOST_HEADS),
        "rms_norm_eps": k.number(_EPS, k.get("attention.layer_norm_epsilon")),
        "tie_word_embeddings": not k.has("output.weight"),
    }


def _dense(model_type: str) -> Callable[[Keys], Config]:
    def read(k: Keys) -> Config:
        for key in ("expert_count", "expert_used_count"):
            k.one_of(key, 0)
        return _usual(k, model_type) | _width(k)

    return read


def _width(k: Keys) -> Config:
    return {"intermediate_size": k.size("feed_forward_length")}


def _experts(k: Keys) -> Config:
    """Under the name that each family has for their number."""
    count, dense = k.size("expert_count", most=MOST_EXPERTS), k.count("feed_forward_length")
    return _counted(k, count) | {
        "intermediate_size": dense,
        "moe_intermediate_size": k.size("expert_feed_forward_length", dense or None),
    }


def _counted(k: Keys, experts: int) -> Config:
    names = "num_experts", "num_local_experts", "n_routed_experts"
    return dict.fromkeys(names, experts) | {"num_experts_per_tok": k.size("expert_used_count")}


def _kinds(chosen: list[int], kind: str) -> Config:
    return {"layer_types": [kind if one else _FULL for one in chosen]}


def _all_but_each(k: Keys, period: int) -> list[int]:
    return [int((layer + 1) % period != 0) for layer in range(k.layers)]


def _windows(k: Keys, period: int) -> Config:
    """The pattern is a flag for each layer, or the period of the full ones."""
    if isinstance(k.get(key := f"{_WINDOW}_pattern"), list):
        return _kinds(k.by_layer(key), _SLIDING)
    period = k.size(key, period)
    return _kinds(_all_but_each(k, period if k.get(_WINDOW) else 1), _SLIDING)


def _llama(k: Keys) -> Config:
    if k.count("expert_count"):
        return _usual(k, "mixtral") | _experts(k)
    return _dense("llama")(k)


def _mistral_3(k: Keys) -> Config:
    config = _llama(k)
    if not (beta := k.number("attention.temperature_scale", 0)):
        return config
    trained = k.size("rope.scaling.original_context_length", most=MOST_POSITIONS)
    growth = {"llama_4_scaling_beta": beta, "original_max_position_embeddings": trained}
    rope = config["rope_parameters"] | growth
    return config | {"model_type": "ministral3", "rope_parameters": rope}


def _smollm_3(k: Keys) -> Config:
    turning = k.by_layer("attention.rope_pattern", _all_but_each(k, 4))
    return _dense("smollm3")(k) | {"no_rope_layers": turning}


def _olmoe(k: Keys) -> Config:
    clip = k.number("attention.clamp_kqv", 0) or None
    return _usual(k, "olmoe") | _experts(k) | {"clip_qkv": clip, "norm_topk_prob": False}


def _gpt_oss(k: Keys) -> Config:
    config = _usual(k, "gpt_oss") | _experts(k) | _windows(k, 2)
    if (rope := config["rope_parameters"])["rope_type"] == "yarn":
        rope.setdefault("truncate", False)  # as the models have it; older files do not say
    return config | {"intermediate_size": config["moe_intermediate_size"]}


def _qwen_moe(model_type: str, *, renormalize: bool = True) -> Callable[[Keys], Config]:
    def read(k: Keys) -> Config:
        config = _usual(k, model_type) | _experts(k)
        return config | {
            "shared_expert_intermediate_size": k.count("expert_shared_feed_forward_length")
            or config["intermediate_size"],
            "mlp_only_layers": [i for i in range(k.layers) if k.has("ffn_down.weight", i)],
            "decoder_sparse_step": 1,
            "norm_topk_prob": renormalize,
            "qkv_bias": config["attention_bias"],
        }

    return read


def _with_delta_rule(rest: Callable[[Keys], Config]) -> Callable[[Keys], Config]:
    def read(k: Keys) -> Config:
        usual = _all_but_each(k, k.size("full_attention_interval", 4))
        heads, head_dim, groups, state, taps = _recurrence(k)
        if heads % groups:
            raise ValueError(f"{heads} value heads cannot share {groups} key heads")
        return (
            rest(k)
            | _kinds(k.by_layer("attention.recurrent_layers", usual), _LINEAR)
            | {
                "linear_num_value_heads": heads,
                "linear_value_head_dim": head_dim,
                "linear_num_key_heads": groups,
                "linear_key_head_dim": state,
                "linear_conv_kernel_dim": taps,
                "linear_projections_interleaved": False,
            }
        )

    return read


def _recurrence(k: Keys) -> tuple[int, int, int, int, int]:
    """The heads, a head's size, the groups, the size of a group's keys, and the taps."""
    heads = k.size("ssm.time_step_rank", most=MOST_HEADS)
    return (
        heads,
        k.size("ssm.inner_size") // heads,
        k.size("ssm.group_count", most=MOST_HEADS),
        k.size("ssm.state_size", most=MOST_HEAD_DIM),
        k.size("ssm.conv_kernel"),
    )


def _granite(k: Keys) -> Config:
    """A Granite 4 with no Mamba layers is written as the older architectures are."""
    config = _usual(k, "granite") | _width(k)
    shared, experts = k.count("expert_shared_feed_forward_length"), k.count("expert_count")
    mamba = [int(not heads) for heads in k.by_layer(_KV_HEADS, [1] * k.layers)]
    turns = k.flag("rope.scaling.finetuned", True)
    config |= _experts(k) if experts else {"num_local_experts": k.one_of("expert_used_count", 0)}
    config |= {
        "attention_multiplier": k.number("attention.scale", 0) or config["head_dim"] ** -0.5,
        "embedding_multiplier": k.number("embedding_scale", 0) or 1,
        "residual_multiplier": k.number("residual_scale", 0) or 1,
        "logits_scaling": k.number("logit_scale", 0) or 1,
    }
    if any(mamba):
        names = "mamba_n_heads", "mamba_d_head", "mamba_n_groups", "mamba_d_state", "mamba_d_conv"
        config |= dict(zip(names, _recurrence(k), strict=True)) | {
            "mamba_conv_bias": k.has("ssm_conv1d.bias"),
            "mamba_proj_bias": k.has("ssm_in.bias"),
        }
    k.harmless(*(name for name in k.names() if name.startswith("ssm.") and not any(mamba)))
    if turns and not shared and not any(mamba):
        return config | {"model_type": "granitemoe" if experts else "granite"}
    return (config | _kinds(mamba, _LINEAR)) | {
        "model_type": "granitemoehybrid",
        "shared_intermediate_size": shared or config["intermediate_size"],
        "position_embedding_type": "rope" if turns else "nope",
    }


def _nemotron_h(k: Keys) -> Config:
    config = _usual(k, "nemotron_h", rope=False)
    k.harmless(*(name for name in k.names() if name.startswith("rope.")))
    attends, wide = k.by_layer(_KV_HEADS), k.by_layer("feed_forward_length")
    if experts := k.count("expert_count", MOST_EXPERTS):
        k.harmless("expert_shared_count")
        config |= (_counted(k, experts) | _grouped(k)) | {
            "moe_intermediate_size": k.size("expert_feed_forward_length"),
            "moe_shared_expert_intermediate_size": k.size("expert_shared_feed_forward_length"),
            "moe_latent_size": k.count("moe_latent_size") or None,
        }
    other = "moe" if experts else "mlp"
    names = "mamba_num_heads", "mamba_head_dim", "n_groups", "ssm_state_size", "conv_kernel"
    return (config | _width(k) | dict(zip(names, _recurrence(k), strict=True))) | {
        "layer_types": [
            _FULL if heads else other if width else _LINEAR
            for heads, width in zip(attends, wide, strict=True)
        ],
        "layer_norm_epsilon": config["rms_norm_eps"],
        "use_conv_bias": k.has("ssm_conv1d.bias"),
        "use_bias": k.has("ssm_in.bias"),
    }


def _grouped(k: Keys) -> Config:
    """DeepSeek's router. A file that does not say has sigmoids if it has their bias."""
    usual = Gating.SIGMOID if k.has("exp_probs_b.bias") else Gating.SOFTMAX
    if (k.count("expert_gating_func") or usual) != Gating.SIGMOID:
        raise UnsupportedError("only a sigmoid expert_gating_func is implemented, as DeepSeek-V3's")
    groups = k.count("expert_group_count", MOST_EXPERTS) or 1
    return {
        "n_group": groups,
        "topk_group": k.count("expert_group_used_count") or groups,
        "routed_scaling_factor": k.number("expert_weights_scale", 0) or 1,
        "norm_topk_prob": k.flag("expert_weights_norm"),
    }


def _deepseeks_experts(k: Keys) -> Config:
    return (_experts(k) | _grouped(k)) | {
        "n_shared_experts": k.size("expert_shared_count"),
        "first_k_dense_replace": k.count("leading_dense_block_count"),
    }


def _glm_4_moe(k: Keys) -> Config:
    config = _usual(k, "glm4_moe") | _deepseeks_experts(k)
    return config | {"use_qk_norm": k.has("attn_q_norm.weight")}


def _deepseek(k: Keys) -> Config:
    config = _basics(k, "deepseek_v3") | _deepseeks_experts(k)
    # Newer files have the cache's sizes in these keys, and the heads' in keys of their own.
    k.harmless(_KV_HEADS, "attention.key_length", "attention.value_length")
    keys, values = (
        k.size(f"attention.{name}_mla", k.get(f"attention.{name}"), MOST_HEAD_DIM)
        for name in ("key_length", "value_length")
    )
    turned = k.size("rope.dimension_count", most=MOST_HEAD_DIM)
    if "mscale" in (rope := read_rope(k, turned)):  # its converter wrote a tenth of both
        rope["mscale"] = rope["mscale_all_dim"] = 10 * rope["mscale_all_dim"]
    return config | {
        "num_key_value_heads": config["num_attention_heads"],
        "kv_lora_rank": k.size("attention.kv_lora_rank"),
        "q_lora_rank": k.count("attention.q_lora_rank") or None,
        "qk_rope_head_dim": turned,
        "qk_nope_head_dim": keys - turned,
        "v_head_dim": values,
        "rope_parameters": rope,
        "rope_interleave": True,
        "attention_bias": k.has("attn_kv_a_mqa.bias"),
    }


def _lfm_2(k: Keys, model_type: str = "lfm2") -> Config:
    convolves = [int(not heads) for heads in k.by_layer(_KV_HEADS)]
    return (_usual(k, model_type) | _width(k) | _kinds(convolves, "conv")) | {
        "block_auto_adjust_ff_dim": False,
        "conv_L_cache": k.size("shortconv.l_cache"),
        "conv_bias": k.has("shortconv.conv.bias"),
    }


def _lfm_2_moe(k: Keys) -> Config:
    k.one_of("expert_gating_func", int(Gating.SIGMOID))
    return (_lfm_2(k, "lfm2_moe") | _experts(k)) | {
        "num_dense_layers": k.count("leading_dense_block_count"),
        "routed_scaling_factor": k.number("expert_weights_scale", 0) or 1,
        "norm_topk_prob": True,
        "use_expert_bias": k.has("exp_probs_b.bias"),
    }


def _gemma(k: Keys, full_rope: Config) -> Config:
    sliding = {"rope_type": "default", "rope_theta": k.number("rope.freq_base_swa", 1e4)}
    return _windows(k, 6) | {
        "dtype": "bfloat16",  # its activations overflow fp16
        "rope_parameters": {_FULL: full_rope, _SLIDING: sliding},
        "final_logit_softcapping": k.number("final_logit_softcapping", 0) or None,
    }


def _gemma_3(k: Keys) -> Config:
    config = _dense("gemma3_text")(k)
    scalar = config["head_dim"]
    if k.layers == _GEMMA_3_27B_LAYERS:
        scalar = config["hidden_size"] // config["num_attention_heads"]
    return config | _gemma(k, config["rope_parameters"]) | {"query_pre_attn_scalar": scalar}


def _gemma_4(k: Keys) -> Config:
    head_dims = {}
    for kind, ending in ((_FULL, ""), (_SLIDING, "_swa")):
        head_dims[kind] = size = k.size(f"attention.key_length{ending}", most=MOST_HEAD_DIM)
        k.one_of(f"attention.value_length{ending}", size)
        k.one_of(f"rope.dimension_count{ending}", size)
    config = _basics(k, "gemma4_text") | _gemma(k, read_rope(k, head_dims[_FULL]))
    kinds, kv_heads = config["layer_types"], k.by_layer(_KV_HEADS, most=MOST_HEADS)
    widths, shared = k.by_layer("feed_forward_length"), k.count("attention.shared_kv_layers")
    own_full = [i for i, kind in enumerate(kinds[: k.layers - shared]) if kind == _FULL]
    experts = k.count("expert_count", MOST_EXPERTS)
    return config | {
        "per_layer_config": {
            layer: {"head_dim": head_dims[kind], "num_key_value_heads": kv_heads[layer]}
            for layer, kind in enumerate(kinds)
        },
        "sliding_window": k.size(_WINDOW, most=MOST_POSITIONS),
        "attention_bias": False,
        "attention_k_eq_v": any(
            k.has("attn_k.weight", i) and not k.has("attn_v.weight", i) for i in own_full
        ),
        "num_kv_shared_layers": shared,
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "hidden_size_per_layer_input": k.count("embedding_length_per_layer_input"),
        "enable_moe_block": bool(experts),
        "num_experts": experts,
        "top_k_experts": k.count("expert_used_count"),
        "moe_intermediate_size": k.count("expert_feed_forward_length"),
    }


class _Architecture(NamedTuple):
    config: Callable[[Keys], Config]
    #: By a pattern for a tensor's name, without its layer.
    undo: Mapping[str, Undo] = {}


_PAIRED, _DELTA, _TILED = transforms.PAIRED, transforms.DELTA_RULE, transforms.TILED_DELTA_RULE
ARCHITECTURES = {
    "deepseek2": _Architecture(_deepseek),
    "gemma3": _Architecture(_gemma_3, transforms.PLUS_ONE),
    "gemma4": _Architecture(_gemma_4),
    "glm4moe": _Architecture(_glm_4_moe),
    "gpt-oss": _Architecture(_gpt_oss),
    "granite": _Architecture(_granite, _PAIRED),
    "granitehybrid": _Architecture(_granite, _PAIRED | transforms.DECAYS),
    "granitemoe": _Architecture(_granite, _PAIRED),
    "lfm2": _Architecture(_lfm_2),
    "lfm2moe": _Architecture(_lfm_2_moe),
    "llama": _Architecture(_llama, _PAIRED),
    "mistral3": _Architecture(_mistral_3, _PAIRED),
    "nemotron_h": _Architecture(_nemotron_h, _PAIRED | transforms.DECAYS),
    "nemotron_h_moe": _Architecture(_nemotron_h, _PAIRED | transforms.DECAYS),
    "olmoe": _Architecture(_olmoe),
    "phi3": _Architecture(_dense("phi3")),
    "qwen2": _Architecture(_dense("qwen2")),
    "qwen2moe": _Architecture(_qwen_moe("qwen2_moe", renormalize=False)),
    "qwen3": _Architecture(_dense("qwen3")),
    "qwen35": _Architecture(_with_delta_rule(_dense("qwen3_5_text")), _TILED),
    "qwen35moe": _Architecture(_with_delta_rule(_qwen_moe("qwen3_5_moe_text")), _TILED),
    "qwen3moe": _Architecture(_qwen_moe("qwen3_moe")),
    "qwen3next": _Architecture(_with_delta_rule(_qwen_moe("qwen3_next")), _DELTA),
    "smollm3": _Architecture(_smollm_3, _PAIRED),
}
#: Other keys outside the architecture's are notes, or the tokenizer's.
_FOREIGN = "adapter.", "prism."
_RECURRENT_ROWS = (
    ("linear_num_value_heads", "linear_value_head_dim"),
    ("linear_num_key_heads", "linear_key_head_dim"),
    ("mamba_n_heads", "mamba_d_head"),
    ("mamba_n_groups", "mamba_d_state"),
    ("mamba_num_heads", "mamba_head_dim"),
    ("n_groups", "ssm_state_size"),
)


def _check_size(config: Config) -> None:
    """Blocks list each expert, and each row that they move, before any tensor is looked for."""

    def size(*keys: str) -> int:
        return math.prod(config.get(key) or 0 for key in keys)

    head_dim = max(size(key) for key in ("head_dim", "qk_nope_head_dim", "v_head_dim"))
    rows = (head_dim + size("qk_rope_head_dim")) * size("num_attention_heads")
    rows += sum(size(*keys) for keys in _RECURRENT_ROWS)
    for what, count, most in (("experts", size("num_experts"), 1 << 16), ("rows", rows, 1 << 22)):
        if count * size("num_hidden_layers") > most:
            raise UnsupportedError(f"its layers' heads and MLPs have more than {most:,} {what}")


class Translation(NamedTuple):
    config: Config
    undo: Mapping[str, Undo]
    #: Matches the names of the tensors that the model need not take.
    spare: str


def translate(header: Header, where: str) -> Translation:
    metadata: Mapping[str, Any] = header.metadata
    with errors_in(where):
        if (kind := metadata.get("general.type", "model")) != "model":
            raise UnsupportedError(f"general.type is {shown(kind)}, and only a model can be run")
        if (name := str(metadata["general.architecture"])) not in ARCHITECTURES:
            raise UnsupportedError(
                f"architecture {shown(name)} is not supported; these are: "
                f"{', '.join(ARCHITECTURES)}"
            )
        if foreign := [key for key in metadata if key.startswith(_FOREIGN)]:
            raise UnsupportedError(f"{foreign[0]} is not implemented")
        keys, (read, undo) = Keys(header, name), ARCHITECTURES[name]
        config: Config = {"dtype": None, **read(keys)}
        keys.refuse_the_rest()
        _check_size(config)
        rows = math.prod(header.entries["token_embd.weight"].shape[:-1])
    unrun = (rf"blk\.{layer}\..*" for layer in range(keys.layers, keys.blocks))
    sharing = range(max(0, keys.layers - config.get("num_kv_shared_layers", 0)), keys.layers)
    unshared = (rf"blk\.{layer}\.attn_(k|v|k_norm|qkv)\.weight" for layer in sharing)
    config |= {"vocab_size": rows, "vocab_size_per_layer_input": rows}
    return Translation(config, undo, "|".join([*keys.vectors, *unrun, *unshared]))
