"""Phi-3 and Phi-4: fused projections, and RoPE that may turn only part of each head."""

from ..blocks.block import Block
from ..blocks.feed_forward import Fused
from .common import usual
from .common.config import Config
from .common.description import Description


def describe(c: Config) -> Description:
    rotary = c.rotary(partial=True)

    def layer(index: int) -> list[Block]:
        at = f"{c.layer(index)}.mlp"
        fused = Fused(f"{at}.gate_up_proj.weight", f"{at}.down_proj.weight")
        return [
            usual.attention(c, index, rotary=rotary, window=c.window(index), fused_name="qkv_proj"),
            usual.mlp(c, index, spellings=[fused]),
        ]

    return usual.decoder(c, layer)
