"""LFM2-MoE: LFM2's mixers, with experts after the first layers."""

from ...reference.ops.route import Grouping
from ..blocks.block import Block
from . import lfm2
from .common import usual
from .common.config import Config
from .common.description import Description


def describe(c: Config) -> Description:
    scale = c.positive("routed_scaling_factor")
    sigmoid = Grouping(groups=1, top_groups=1, sigmoid=True, scale=scale, least_total=1e-6)

    def feed_forward(index: int) -> Block:
        if index < c["num_dense_layers"]:
            return lfm2.feed_forward(c, index)
        at = f"{c.layer(index)}.feed_forward"
        published = usual.separate(f"{at}.experts.{{}}", lfm2.PROJECTIONS)
        router = usual.router(
            c,
            [f"{at}.gate"],
            "num_experts",
            renormalize=c.flag("norm_topk_prob"),
            grouping=sigmoid,
            choice_bias=f"{at}.expert_bias" if c.flag("use_expert_bias") else None,
        )
        spellings, width = [published, *usual.expert_spellings(at)], c.size("moe_intermediate_size")
        return lfm2.feed_forward(c, index, spellings=spellings, width=width, router=router)

    return lfm2.decoder(c, feed_forward)
