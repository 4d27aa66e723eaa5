"""GraniteMoE: experts, and multipliers on the embedding, scores, branches and logits."""

from typing import Any

from ..blocks.block import Block
from ..blocks.feed_forward import Fused
from . import granite
from .common import usual
from .common.config import Config
from .common.description import Description


def describe(c: Config) -> Description:
    scale, score_scale = c.positive("residual_multiplier"), c.positive("attention_multiplier")

    def layer(index: int) -> list[Block]:
        return [
            usual.attention(c, index, scale=scale, score_scale=score_scale, **usual.biases(c)),
            experts(c, index, scale=scale),
        ]

    return granite.decoder(c, layer)


def experts(c: Config, index: int, **differences: Any) -> Block:
    at = f"{c.layer(index)}.block_sparse_moe"
    published = Fused(f"{at}.input_linear.weight", f"{at}.output_linear.weight")
    spellings = [published, *usual.expert_spellings(at)]
    router = usual.router(c, [f"{at}.router.layer", f"{at}.router"], "num_local_experts")
    return usual.mlp(c, index, spellings=spellings, router=router, **differences)
