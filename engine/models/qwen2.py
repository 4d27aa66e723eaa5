"""Qwen2 and Qwen2.5: biases on q, k and v."""

from ..blocks.block import Block
from .common import usual
from .common.config import Config
from .common.description import Description


def describe(c: Config) -> Description:
    def layer(index: int) -> list[Block]:
        return [
            usual.attention(c, index, window=c.window(index), qkv_bias=True),
            usual.mlp(c, index),
        ]

    return usual.decoder(c, layer)
