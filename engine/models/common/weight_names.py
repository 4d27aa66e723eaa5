"""The weights that a config calls for, by the names and shapes that they have unquantized."""

import re
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from .config import ModelConfig

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
_PARTS = "gate", "up", "down"
EXPERT_ROLES = *_PARTS, "stacked_gate_up", "stacked_down"


@dataclass(frozen=True)
class Weight:
    name: str
    shape: tuple[int, ...]
    #: What it is to the decoder, in which layer, and from which row or expert on.
    role: str
    layer: int | None = None
    first: int = 0
    #: Whether gate and up rows alternate in it.
    interleaved: bool = False
    #: Whether, unless it is quantized, the files swap the last two dimensions of `shape`.
    transposed: bool = False


def weights_of(config: ModelConfig, present: Container[str] = ()) -> Iterator[Weight]:
    """`present` settles which names are meant, where a family has more than one spelling."""
    table = len(config.vocabulary), config.hidden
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


def unquantized_names(tensors: Iterable[str]) -> set[str]:
    """The names that these tensors' weights have, whether or not their codes are packed."""
    return {re.sub(r"\.(qweight|weight_packed)$", ".weight", name) for name in tensors}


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
    if config.family.sinks:
        yield Weight("self_attn.sinks", (config.heads,), "sinks")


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
            yield Weight("mlp.gate_proj.bias", (layer.width,), "gate_up_bias")
            yield Weight("mlp.up_proj.bias", (layer.width,), "gate_up_bias", first=layer.width)
            yield Weight("mlp.down_proj.bias", (hidden,), "down_bias")
        return
    names = config.family.moe_names

    def spelled(spellings: Iterable[tuple[str, ...]]) -> list[str]:
        choices = ([f"{block}.{name}" for name in s] for s in spellings for block in names.blocks)
        return max(choices, key=lambda s: sum(prefix + name.format(0) in present for name in s))

    (router,) = spelled((f"{name}.weight",) for name in names.routers)
    yield Weight(router, (layer.experts, hidden), "router")
    if len(experts := spelled(names.experts)) == len(_PARTS):
        for expert in range(layer.experts):
            for name, part, shape in zip(experts, _PARTS, shapes, strict=True):
                yield Weight(name.format(expert), shape, part, first=expert)
        return
    (gate_up, down), interleaved = experts, names.interleaved
    gate_up_rows, down_rows = (layer.experts, 2 * layer.width), (layer.experts, hidden)
    stacked = partial(Weight, transposed=interleaved)
    yield stacked(gate_up, (*gate_up_rows, hidden), "stacked_gate_up", interleaved=interleaved)
    yield stacked(down, (*down_rows, layer.width), "stacked_down")
    if config.mlp_bias:
        yield Weight(router.replace(".weight", ".bias"), (layer.experts,), "router_bias")
        yield Weight(f"{gate_up}_bias", gate_up_rows, "gate_up_bias", interleaved=interleaved)
        yield Weight(f"{down}_bias", down_rows, "down_bias")
