"""Granite: Llama with multipliers on the embedding, scores, branches and logits."""

from collections.abc import Callable

from ..blocks.block import Block
from .common import usual
from .common.config import Config
from .common.description import Description


def describe(c: Config) -> Description:
    scale, score_scale = c.positive("residual_multiplier"), c.positive("attention_multiplier")

    def layer(index: int) -> list[Block]:
        return [
            usual.attention(c, index, scale=scale, score_scale=score_scale, **usual.biases(c)),
            usual.mlp(c, index, scale=scale, bias=c.flag("mlp_bias")),
        ]

    return decoder(c, layer)


def decoder(c: Config, layer: Callable[[int], list[Block]]) -> Description:
    embedding_scale, logits_scale = c.positive("embedding_multiplier"), c.positive("logits_scaling")
    return usual.decoder(c, layer, scale=embedding_scale, logits_scale=1 / logits_scale)
