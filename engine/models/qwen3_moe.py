"""Qwen3-MoE: Qwen3's attention, with experts in all layers or some."""

from ..blocks.attention import QkNorm
from ..blocks.block import Block
from .common import usual
from .common.config import Config
from .common.description import Description


def describe(c: Config) -> Description:
    def layer(index: int) -> list[Block]:
        window, qk_norm = c.window(index), QkNorm(c.eps)
        attention = usual.attention(c, index, window=window, qk_norm=qk_norm, **usual.biases(c))
        skipped = index in c["mlp_only_layers"] or (index + 1) % c.size("decoder_sparse_step")
        if skipped or not c["num_local_experts"]:
            return [attention, usual.mlp(c, index)]
        at, renormalize = f"{c.layer(index)}.mlp", c.flag("norm_topk_prob")
        experts = usual.mlp(
            c,
            index,
            spellings=usual.expert_spellings(at),
            width=c.size("moe_intermediate_size"),
            router=usual.router(c, [f"{at}.gate"], "num_local_experts", renormalize=renormalize),
        )
        return [attention, experts]

    return usual.decoder(c, layer)
