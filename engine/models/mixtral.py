"""Mixtral: Mistral with experts. Writers mix its old and new names freely."""

from ..blocks.block import Block
from .common import usual
from .common.config import Config
from .common.description import Description


def describe(c: Config) -> Description:
    def layer(index: int) -> list[Block]:
        modules = [f"{c.layer(index)}.{name}" for name in ("block_sparse_moe", "mlp")]
        spellings = [
            spelling
            for at in modules
            for spelling in (
                usual.separate(f"{at}.experts.{{}}", ("w1", "w3", "w2")),
                *usual.expert_spellings(at),
            )
        ]
        router = usual.router(c, [f"{at}.gate" for at in modules], "num_local_experts")
        return [
            usual.attention(c, index, window=c.window(index)),
            usual.mlp(c, index, spellings=spellings, router=router),
        ]

    return usual.decoder(c, layer)
