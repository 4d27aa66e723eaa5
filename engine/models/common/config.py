"""A model's config.json, reduced to what the decoder needs. What it cannot honour is refused."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from ....ops.checks import positive_int
from ....reference.formats.weight_formats import WeightFormat
from ....reference.ops.activation import ClampedSwiGLU
from ....reference.ops.quantize import CONVERSIONS
from ....registry import UnsupportedError
from ...blocks.rotary import Rotary, read_rotary, with_one_rope
from ...checkpoint.packings import Packing
from ...checkpoint.quantization import Quantization, read_quantization
from ...checkpoint.settings import errors_in
from .families import Family, family_of
from .foreign_settings import position_limits, refuse_foreign_settings

LAYER_TYPES = ("full_attention", "sliding_attention")
_MAX_LAYERS = 4096


@dataclass(frozen=True)
class LayerConfig:
    #: How many tokens a token sees, itself included; None is all before it.
    window: int | None
    #: A dense layer is one expert with no router.
    routed: bool
    experts: int
    top_k: int
    width: int
    #: The formats of its weights. None is the activations' dtype, which the router always has.
    qkv_format: WeightFormat | None = None
    out_format: WeightFormat | None = None
    experts_format: WeightFormat | None = None


@dataclass(frozen=True)
class Share:
    """The parts of a model that one rank holds."""

    whole: "ModelConfig"
    rank: int
    heads: range
    kv_heads: range
    #: Of each layer's MLP or experts.
    widths: tuple[range, ...]
    vocabulary: range


@dataclass(frozen=True)
class ModelConfig:
    model_type: str
    family: Family
    layers: tuple[LayerConfig, ...]
    vocab_size: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    max_positions: int
    #: What would give it more positions, if that were implemented.
    positions_limited_by: str | None
    eps: float
    rotary: Rotary
    dtype: torch.dtype | None
    tied: bool
    qkv_bias: bool
    out_bias: bool
    mlp_bias: bool
    activation: ClampedSwiGLU
    renormalize: bool
    attention_scale: float
    embedding_scale: float
    residual_scale: float
    logits_scale: float
    #: What config.json says of a ready-quantized checkpoint.
    quantization: Quantization | None = None
    #: How its quantized weights are stored, by their names; None until `with_packings`.
    packings: Mapping[str, Packing] | None = None
    head_format: WeightFormat | None = None
    #: The formats that unquantized tensors are converted to while they load.
    conversions: tuple[str, ...] = ()
    #: If this is one rank's config, its heads and widths are those of this share.
    share: Share | None = None

    @property
    def whole(self) -> "ModelConfig":
        return self.share.whole if self.share else self

    @property
    def vocabulary(self) -> range:
        """The tokens that it has rows of the embedding and the LM head for."""
        return self.share.vocabulary if self.share else range(self.vocab_size)

    @property
    def qkv_width(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_dim


def read_config(
    raw: dict[str, Any], side_files: Mapping[str, dict[str, Any]] | None = None
) -> ModelConfig:
    """`side_files` are the quantization settings from beside config.json."""
    family = family_of(raw)
    stored = read_quantization(raw, side_files or {})
    if stored and stored.method not in family.quant_methods:
        raise UnsupportedError(
            f"config.json: quantization_config ({stored.method}) is not implemented for "
            f"{raw['model_type']}; these are: {', '.join(family.quant_methods)}"
        )
    if positive_int("config.json: num_hidden_layers", raw.get("num_hidden_layers")) > _MAX_LAYERS:
        raise UnsupportedError(f"config.json: num_hidden_layers must be at most {_MAX_LAYERS}")
    with errors_in("config.json"):
        refuse_foreign_settings(raw, family)
        raw, limits = with_one_rope(raw), position_limits(raw, family)
    from transformers import AutoConfig  # slow, so after the checks that do not need it

    try:
        return replace(_reduce(AutoConfig.for_model(**raw), family, limits), quantization=stored)
    except UnsupportedError as error:
        raise UnsupportedError(f"config.json: {error}") from None
    except Exception as error:  # transformers reports bad fields with many types
        cause = (
            f"{error} is missing" if isinstance(error, KeyError) else " ".join(str(error).split())
        )
        raise ValueError(f"config.json: {cause}") from None


def converted_to(config: ModelConfig, quantization: str | None) -> ModelConfig:
    """The model with its projections and experts in this format, and its LM head in int8.

    A ready-quantized one stays as it is, and `quantization` can only name what it has.
    """
    stored = config.quantization
    if quantization is None or (stored and quantization in stored.names):
        return config
    if stored:
        raise ValueError(
            f"the checkpoint is already quantized ({', '.join(stored.names)}), and is not "
            f"converted to {quantization}; leave quantization unset"
        )
    if quantization not in CONVERSIONS:
        raise ValueError(
            f"quantization is {quantization!r}, but config.json has no such quantization_config; "
            f"unquantized weights can be converted to {', '.join(CONVERSIONS)}"
        )
    formats = dict.fromkeys(
        ("qkv_format", "out_format", "experts_format"), CONVERSIONS[quantization]
    )
    return replace(
        config,
        layers=tuple(replace(layer, **formats) for layer in config.layers),  # type: ignore[arg-type]
        head_format=CONVERSIONS["int8"],
        conversions=tuple(dict.fromkeys((quantization, "int8"))),
    )


def _reduce(parsed: Any, family: Family, limits: Mapping[str, int]) -> ModelConfig:
    def size(name: str) -> int:
        return positive_int(name, getattr(parsed, name))

    def multiplier(name: str, otherwise: float) -> float:
        value = getattr(parsed, name) if family.multipliers else otherwise
        if not isinstance(value, int | float) or not 0 < value < math.inf:
            raise ValueError(f"{name} must be a positive number, not {value!r}")
        return value

    if parsed.hidden_act not in ("silu", "swish"):
        raise UnsupportedError(f"hidden_act {parsed.hidden_act!r} is not implemented")
    hidden, heads, kv_heads = map(
        size, ("hidden_size", "num_attention_heads", "num_key_value_heads")
    )
    head_dim = positive_int("head_dim", getattr(parsed, "head_dim", None) or hidden // heads)
    if heads % kv_heads:
        raise ValueError(f"{heads} attention heads cannot share {kv_heads} key-value heads")
    if not 0 <= parsed.rms_norm_eps < math.inf:
        raise ValueError(f"rms_norm_eps must not be {parsed.rms_norm_eps}")
    rotary = read_rotary(parsed.rope_parameters, head_dim, size("max_position_embeddings"))
    ends = (rotary.limited_by, rotary.max_positions), *limits.items()
    limited_by, max_positions = min(ends, key=lambda end: end[1])
    return ModelConfig(
        model_type=parsed.model_type,
        family=family,
        layers=tuple(_layer(parsed, family, i) for i in range(parsed.num_hidden_layers)),
        vocab_size=size("vocab_size"),
        hidden=hidden,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        max_positions=max_positions,
        positions_limited_by=limited_by,
        eps=parsed.rms_norm_eps,
        rotary=rotary,
        dtype=parsed.dtype,
        tied=bool(parsed.tie_word_embeddings),
        qkv_bias=family.qkv_bias(parsed),
        out_bias=family.out_bias(parsed),
        mlp_bias=family.mlp_bias(parsed),
        activation=family.activation(parsed),
        renormalize=family.renormalize(parsed),
        attention_scale=multiplier("attention_multiplier", head_dim**-0.5),
        embedding_scale=multiplier("embedding_multiplier", 1),
        residual_scale=multiplier("residual_multiplier", 1),
        logits_scale=1 / multiplier("logits_scaling", 1),
    )


def _layer(parsed: Any, family: Family, index: int) -> LayerConfig:
    window = parsed.sliding_window if family.sliding else None
    if layer_types := getattr(parsed, "layer_types", None):
        if layer_types[index] not in LAYER_TYPES:
            raise UnsupportedError(f"layer type {layer_types[index]!r} is not implemented")
        slides = layer_types[index] == "sliding_attention"
        if slides and not family.sliding:
            raise UnsupportedError(f"sliding layers are not implemented for {parsed.model_type}")
        window = positive_int("sliding_window", window) if slides else None
    elif window is not None:
        window = positive_int("sliding_window", window)
    if not family.is_moe_layer(parsed, index):
        width = positive_int("intermediate_size", parsed.intermediate_size)
        return LayerConfig(window, False, 1, 1, width)
    experts = positive_int("the number of experts", parsed.num_local_experts)
    top_k = positive_int("num_experts_per_tok", parsed.num_experts_per_tok)
    if top_k > experts:
        raise ValueError(f"num_experts_per_tok is {top_k}, but there are {experts} experts")
    width = positive_int("the experts' intermediate size", family.expert_width(parsed))
    return LayerConfig(window, True, experts, top_k, width)
