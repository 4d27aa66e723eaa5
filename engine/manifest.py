"""The tensors that a config calls for, and the check of a checkpoint against them."""

import math
from collections.abc import Container, Iterator
from dataclasses import dataclass, replace

import torch

from ..reference.weight_formats import WeightFormat, row_bytes
from ..registry import UnsupportedError, warn_once
from .checkpoint import Checkpoint
from .config import ModelConfig

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
_PARTS = "gate", "up", "down"
# Below self_attn, as different exporters name the scales of the key and the value.
_KV_SCALES = (
    ("k_scale", "v_scale"),
    ("attn.k_scale", "attn.v_scale"),
    ("k_proj.k_scale", "v_proj.v_scale"),
    ("kv_scale", "kv_scale"),
)


@dataclass(frozen=True)
class Weight:
    name: str
    shape: tuple[int, ...]
    #: What it is to the decoder, in which layer, and from which row or expert on.
    role: str
    layer: int | None = None
    first: int = 0


def manifest(config: ModelConfig, present: Container[str] = ()) -> Iterator[Weight]:
    """`present` settles which names are meant, where a family has more than one spelling."""
    table = config.vocab_size, config.hidden
    if config.tied:
        yield Weight(
            HEAD if HEAD in present and EMBEDDING not in present else EMBEDDING, table, "head"
        )
    else:
        yield Weight(EMBEDDING, table, "embedding")
        yield Weight(HEAD, table, "head")
    yield Weight("model.norm.weight", (config.hidden,), "final_norm")
    for layer in range(len(config.layers)):
        prefix = f"model.layers.{layer}."
        for weight in (*_attention(config), *_feed_forward(config, layer, prefix, present)):
            yield replace(weight, name=prefix + weight.name, layer=layer)


def format_of(config: ModelConfig, weight: Weight) -> WeightFormat | None:
    """The format that the decoder keeps a tensor in."""
    if weight.layer is None:
        return config.head_format if weight.role == "head" else None
    layer = config.layers[weight.layer]
    if weight.role in (*_PARTS, "stacked_gate_up", "stacked_down"):
        return layer.experts_format
    return {"qkv": layer.qkv_format, "out": layer.out_format}.get(weight.role)


def weight_bytes(config: ModelConfig, dtype: torch.dtype) -> int:
    return sum(
        math.prod(weight.shape[:-1]) * row_bytes(format_of(config, weight), dtype, weight.shape[-1])
        for weight in manifest(config)
    )


def reconcile(config: ModelConfig, checkpoint: Checkpoint) -> ModelConfig:
    """Checks names, shapes and dtypes, and returns the config with what only the files can say."""
    entries = checkpoint.entries
    both_tables = EMBEDDING in entries and HEAD in entries
    if config.tied and both_tables and not _same(checkpoint, EMBEDDING, HEAD):
        warn_once(f"{checkpoint.name} ties its embeddings, but its {HEAD} differs, and is used.")
        config = replace(config, tied=False)
    weights = list(manifest(config, entries))
    if missing := [weight.name for weight in weights if weight.name not in entries]:
        raise ValueError(f"{checkpoint.name} lacks {_listed(missing)}")
    for weight in weights:
        checkpoint.dtype(weight.name)
        if entries[weight.name].shape != weight.shape:
            raise ValueError(
                f"tensor {weight.name} has shape {list(entries[weight.name].shape)}, "
                f"but config.json calls for {list(weight.shape)}"
            )
    known = {HEAD, *(weight.name for weight in weights)}
    scales = [_kv_scale_names(checkpoint, layer) for layer in range(len(config.layers))]
    known.update(*scales)
    if any(scales) and not all(scales):
        unscaled = [f"model.layers.{i}.self_attn.k_scale" for i, s in enumerate(scales) if not s]
        warn_once(f"{checkpoint.name} has KV scales but lacks {_listed(unscaled)}; 1 is used.")
    if unused := [name for name in entries if name not in known and not name.endswith(".inv_freq")]:
        warn_once(f"{checkpoint.name} has {_listed(unused)}, which this model does not use.")
    return replace(config, dtype=config.dtype or checkpoint.dtype(weights[0].name))


def kv_scales(checkpoint: Checkpoint, layer: int) -> tuple[float, float] | None:
    """The fp8 scales of a layer's keys and values, if the checkpoint ships them."""
    scales = []
    for name in _kv_scale_names(checkpoint, layer):
        if name not in checkpoint.entries:
            raise ValueError(f"{checkpoint.name} lacks the tensor {name}, though it has its twin")
        if math.prod(checkpoint.entries[name].shape) != 1:
            raise UnsupportedError(f"tensor {name}: only one KV scale for a layer is implemented")
        scales.append(float(checkpoint.read(name).float()))
        if not 1e-30 < scales[-1] < 1e30:
            raise ValueError(f"tensor {name} must be a positive scale, not {scales[-1]}")
    return (scales[0], scales[1]) if scales else None


def _kv_scale_names(checkpoint: Checkpoint, layer: int) -> list[str]:
    pairs = ([f"model.layers.{layer}.self_attn.{name}" for name in pair] for pair in _KV_SCALES)
    return next((pair for pair in pairs if any(name in checkpoint.entries for name in pair)), [])


def _attention(config: ModelConfig) -> Iterator[Weight]:
    hidden, first = config.hidden, 0
    yield Weight("input_layernorm.weight", (hidden,), "attention_norm")
    for part, heads in (("q", config.heads), ("k", config.kv_heads), ("v", config.kv_heads)):
        rows = heads * config.head_dim
        yield Weight(f"self_attn.{part}_proj.weight", (rows, hidden), "qkv", first=first)
        if config.qkv_bias:
            yield Weight(f"self_attn.{part}_proj.bias", (rows,), "qkv_bias", first=first)
        if config.family.qk_norm and part != "v":
            yield Weight(f"self_attn.{part}_norm.weight", (config.head_dim,), f"{part}_norm")
        first += rows
    yield Weight("self_attn.o_proj.weight", (hidden, config.heads * config.head_dim), "out")
    if config.out_bias:
        yield Weight("self_attn.o_proj.bias", (hidden,), "out_bias")


def _feed_forward(
    config: ModelConfig, index: int, prefix: str, present: Container[str]
) -> Iterator[Weight]:
    layer, hidden = config.layers[index], config.hidden
    shapes = (layer.width, hidden), (layer.width, hidden), (hidden, layer.width)
    yield Weight("post_attention_layernorm.weight", (hidden,), "experts_norm")
    if not layer.routed:
        for part, shape in zip(_PARTS, shapes, strict=True):
            yield Weight(f"mlp.{part}_proj.weight", shape, part)
            if config.mlp_bias:
                yield Weight(f"mlp.{part}_proj.bias", shape[:1], f"{part}_bias")
        return
    names = max(
        config.family.moe_names,
        key=lambda names: sum(prefix + name.format(0) in present for name in names.experts),
    )
    yield Weight(names.router, (layer.experts, hidden), "router")
    if len(names.experts) == len(_PARTS):
        for expert in range(layer.experts):
            for name, part, shape in zip(names.experts, _PARTS, shapes, strict=True):
                yield Weight(name.format(expert), shape, part, first=expert)
    else:
        gate_up, down = names.experts
        yield Weight(gate_up, (layer.experts, 2 * layer.width, hidden), "stacked_gate_up")
        yield Weight(down, (layer.experts, hidden, layer.width), "stacked_down")


def _same(checkpoint: Checkpoint, one: str, other: str) -> bool:
    if checkpoint.entries[one].shape != checkpoint.entries[other].shape:
        return False
    slabs = zip(checkpoint.slabs(one), checkpoint.slabs(other), strict=True)
    return all(torch.equal(a, b) for (_, a), (_, b) in slabs)


def _listed(names: list[str], shown: int = 4) -> str:
    more = f" and {len(names) - shown} more" if len(names) > shown else ""
    return f"the tensor{'s' * (len(names) > 1)} {', '.join(names[:shown])}{more}"
