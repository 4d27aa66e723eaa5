"""Qwen2-MoE: experts, beside a shared one that every token takes through a sigmoid gate."""

from ...reference.ops.route import Grouping
from ..blocks.block import Block
from ..blocks.feed_forward import Router
from .common import usual
from .common.config import Config
from .common.description import Description


def describe(c: Config) -> Description:
    def layer(index: int) -> list[Block]:
        attention = usual.attention(c, index, window=c.window(index), qkv_bias=c.flag("qkv_bias"))
        return [attention, *feed_forward(c, index)]

    return usual.decoder(c, layer)


def feed_forward(c: Config, index: int) -> list[Block]:
    skipped = index in c["mlp_only_layers"] or (index + 1) % c.size("decoder_sparse_step")
    if skipped or not c["num_experts"]:
        return [usual.mlp(c, index)]
    return experts(c, index, renormalize=c.flag("norm_topk_prob"))


def experts(c: Config, index: int, *, renormalize: bool) -> list[Block]:
    at = f"{c.layer(index)}.mlp"
    routed = usual.mlp(
        c,
        index,
        spellings=usual.expert_spellings(at),
        width=c.size("moe_intermediate_size"),
        router=usual.router(c, [f"{at}.gate"], "num_experts", renormalize=renormalize),
    )
    # It is a mixture of one, on the same input as the others.
    sigmoid = Grouping(groups=1, top_groups=1, sigmoid=True)
    shared = usual.mlp(
        c,
        index,
        norm=None,
        spellings=[usual.separate(f"{at}.shared_expert")],
        width=c.size("shared_expert_intermediate_size"),
        router=Router([f"{at}.shared_expert_gate"], 1, 1, renormalize=False, grouping=sigmoid),
    )
    return [routed, shared]
