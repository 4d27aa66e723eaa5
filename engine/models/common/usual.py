"""Blocks with the config keys and tensor names that most families share.

A family passes what differs, as fields of the block.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ....registry import UnsupportedError
from ...blocks.attention import Attention
from ...blocks.block import Block
from ...blocks.feed_forward import FeedForward, Fused, Router, Separate
from ...blocks.param import vector
from ...blocks.parts import Norm
from ...blocks.vocabulary import Vocabulary
from .config import Config
from .description import Description
from .foreign_settings import position_limits

PROJECTIONS = "gate_proj", "up_proj", "down_proj"


def norm(c: Config, module: str) -> Norm:
    return Norm(vector(f"{module}.weight", c.hidden), c.eps, c.norm_offset)


def attention(c: Config, layer: int, **differences: Any) -> Attention:
    heads, head_dim = c.size("num_attention_heads"), differences.get("head_dim") or c.head_dim
    kv_heads = differences.get("kv_heads") or c.size("num_key_value_heads")
    if heads % kv_heads:
        raise ValueError(f"{heads} attention heads cannot share {kv_heads} key-value heads")
    if "window" not in differences:
        c.layer_type(layer, "full_attention")
    usual: dict[str, Any] = {
        "norm": norm(c, f"{c.layer(layer)}.input_layernorm"),
        "at": f"{c.layer(layer)}.self_attn",
        "rotary": differences.get("rotary") or c.rotary(),
        "score_scale": head_dim**-0.5,
    }
    usual |= {"heads": heads, "kv_heads": kv_heads, "head_dim": head_dim}
    return Attention(hidden=c.hidden, layer=layer, **usual | differences)


def biases(c: Config) -> dict[str, bool]:
    """For a family in which attention_bias is about all four projections."""
    return dict.fromkeys(("qkv_bias", "out_bias"), c.flag("attention_bias"))


def mlp(c: Config, layer: int, **differences: Any) -> FeedForward:
    activation = c.get("hidden_act", "silu")
    if "activation" not in differences and activation not in ("silu", "swish"):
        raise UnsupportedError(f"hidden_act {activation!r} is not implemented")
    usual: dict[str, Any] = {
        "norm": norm(c, f"{c.layer(layer)}.post_attention_layernorm"),
        "spellings": [separate(f"{c.layer(layer)}.mlp")],
        "width": differences.get("width") or c.size("intermediate_size"),
    }
    return FeedForward(hidden=c.hidden, layer=layer, **usual | differences)


def separate(module: str, names: Sequence[str] = PROJECTIONS) -> Separate:
    return Separate(*(f"{module}.{name}" for name in names))


def expert_spellings(module: str) -> list[Separate | Fused]:
    """As most were published, and as transformers holds them."""
    stacked = Fused(f"{module}.experts.gate_up_proj", f"{module}.experts.down_proj")
    return [separate(f"{module}.experts.{{}}"), stacked]


def router(c: Config, names: Sequence[str], count_key: str, **differences: Any) -> Router:
    experts, top_k = c.size(count_key), c.size("num_experts_per_tok")
    if top_k > experts:
        raise ValueError(f"num_experts_per_tok is {top_k}, but there are {experts} experts")
    return Router(names, experts, top_k, **differences)


def decoder(c: Config, layer: Callable[[int], Iterable[Block]], **differences: Any) -> Description:
    """`layer` gives one layer's blocks. The differences are the vocabulary's."""
    layers = c.size("num_hidden_layers")
    blocks = [block for index in range(layers) for block in layer(index)]
    usual: dict[str, Any] = {
        "norm": norm(c, f"{c.root}.norm"),
        "tied": c.flag("tie_word_embeddings"),
        "embedding_name": f"{c.root}.embed_tokens.weight",
        "head_name": f"{c.head}.weight",
    }
    ends: list[tuple[str | None, int]] = [(r.limited_by, r.max_positions) for r in c.ropes.values()]
    ends = ends or [(None, c.size("max_position_embeddings"))]
    limited_by, positions = min([*ends, *position_limits(c.raw, c.read)], key=lambda end: end[1])
    return Description(
        model_type=c["model_type"],
        vocabulary=Vocabulary(
            hidden=c.hidden, layer=None, size=c.size("vocab_size"), **usual | differences
        ),
        blocks=blocks,
        layers=layers,
        dtype=c["dtype"],
        max_positions=positions,
        positions_limited_by=limited_by,
    )
