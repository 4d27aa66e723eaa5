"""LFM2: short convolutions in most layers, and attention in the rest."""

from collections.abc import Callable
from typing import Any

from ..blocks.attention import QkNorm
from ..blocks.block import Block
from ..blocks.short_conv import ShortConv
from .common import usual
from .common.config import Config
from .common.description import Description

PROJECTIONS = "w1", "w3", "w2"


def describe(c: Config) -> Description:
    width = c.size("intermediate_size")
    if c.flag("block_auto_adjust_ff_dim"):
        width = 2 * width // 3
        if c["block_ffn_dim_multiplier"] is not None:
            multiple = c.size("block_multiple_of")
            width = -(-int(c.positive("block_ffn_dim_multiplier") * width) // multiple) * multiple
    return decoder(c, lambda index: feed_forward(c, index, width=width))


def decoder(c: Config, second_block: Callable[[int], Block]) -> Description:
    def layer(index: int) -> list[Block]:
        return [_mixer(c, index), second_block(index)]

    # Despite its name, this norm comes last.
    return usual.decoder(c, layer, norm=usual.norm(c, "model.embedding_norm"))


def feed_forward(c: Config, index: int, **differences: Any) -> Block:
    at = c.layer(index)
    spellings = [usual.separate(f"{at}.feed_forward", PROJECTIONS)]
    own = {"norm": usual.norm(c, f"{at}.ffn_norm"), "spellings": spellings}
    return usual.mlp(c, index, **own | differences)


def _mixer(c: Config, index: int) -> Block:
    at = c.layer(index)
    norm = usual.norm(c, f"{at}.operator_norm")
    if c.layer_type(index, "full_attention", "conv") == "conv":
        taps, bias = c.size("conv_L_cache"), c.flag("conv_bias")
        return ShortConv(
            hidden=c.hidden, layer=index, norm=norm, at=f"{at}.conv", taps=taps, bias=bias
        )
    qk_norm = QkNorm(c.eps, ("q_layernorm", "k_layernorm"))
    return usual.attention(c, index, norm=norm, qk_norm=qk_norm, out_name="out_proj")
