"""Llama, and those that share its code, such as SmolLM2."""

from ..blocks.block import Block
from .common import usual
from .common.config import Config
from .common.description import Description


def describe(c: Config) -> Description:
    def layer(index: int) -> list[Block]:
        return [
            usual.attention(c, index, **usual.biases(c)),
            usual.mlp(c, index, bias=c.flag("mlp_bias")),
        ]

    return usual.decoder(c, layer)
