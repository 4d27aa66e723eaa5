"""Ministral 3: Mistral with queries that grow with their position."""

from dataclasses import replace

from ..blocks.block import Block
from .common import usual
from .common.config import Config
from .common.description import Description


def describe(c: Config) -> Description:
    beta_key, rope = "llama_4_scaling_beta", c["rope_parameters"]
    rotary = c.rotary(heeded=(beta_key, "max_position_embeddings", "type"))
    growth = float(rope[beta_key]), int(rope["original_max_position_embeddings"])
    for_queries = replace(rotary, growth=growth)

    def layer(index: int) -> list[Block]:
        return [
            usual.attention(
                c, index, window=c.window(index), rotary=rotary, query_rotary=for_queries
            ),
            usual.mlp(c, index),
        ]

    return usual.decoder(c, layer)
