"""Qwen3: a norm on each head's query and key."""

from ..blocks.attention import QkNorm
from ..blocks.block import Block
from .common import usual
from .common.config import Config
from .common.description import Description


def describe(c: Config) -> Description:
    def layer(index: int) -> list[Block]:
        window, qk_norm = c.window(index), QkNorm(c.eps)
        return [
            usual.attention(c, index, window=window, qk_norm=qk_norm, **usual.biases(c)),
            usual.mlp(c, index),
        ]

    return usual.decoder(c, layer)
