"""OLMoE: experts, and a norm over all of a token's queries and over all of its keys."""

from ..blocks.attention import QkNorm
from ..blocks.block import Block
from .common import usual
from .common.config import Config
from .common.description import Description


def describe(c: Config) -> Description:
    qk_norm, renormalize = QkNorm(c.eps, across_heads=True), c.flag("norm_topk_prob")
    clip = None if c["clip_qkv"] is None else c.positive("clip_qkv")

    def layer(index: int) -> list[Block]:
        at = f"{c.layer(index)}.mlp"
        router = usual.router(c, [f"{at}.gate"], "num_experts", renormalize=renormalize)
        return [
            usual.attention(c, index, qk_norm=qk_norm, clip=clip, **usual.biases(c)),
            usual.mlp(c, index, spellings=usual.expert_spellings(at), router=router),
        ]

    return usual.decoder(c, layer)
