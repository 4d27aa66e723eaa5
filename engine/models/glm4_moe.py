"""GLM-4.5 to 4.7: RoPE on half of each head, and DeepSeek's experts after the first layers."""

from dataclasses import replace

from ...reference.ops.route import Grouping
from ..blocks.attention import QkNorm
from ..blocks.block import Block
from .common import usual
from .common.config import Config
from .common.description import Description


def describe(c: Config) -> Description:
    rotary, bias = c.rotary(partial=True), c.flag("attention_bias")
    qk_norm = QkNorm(c.eps) if c.flag("use_qk_norm") else None

    def layer(index: int) -> list[Block]:
        attention = usual.attention(c, index, rotary=rotary, qkv_bias=bias, qk_norm=qk_norm)
        dense = index < c["first_k_dense_replace"]
        return [attention, *([usual.mlp(c, index)] if dense else _experts(c, index))]

    # A layer after the last one predicts a second token.
    drafting = rf"model\.layers\.{c['num_hidden_layers']}\..*"
    return replace(usual.decoder(c, layer), harmless_tensors=drafting)


def _experts(c: Config, index: int) -> list[Block]:
    at, width = f"{c.layer(index)}.mlp", c.size("moe_intermediate_size")
    groups, scale = (c.size("n_group"), c.size("topk_group")), c.positive("routed_scaling_factor")
    router = usual.router(
        c,
        [f"{at}.gate"],
        "n_routed_experts",
        renormalize=c.flag("norm_topk_prob"),
        grouping=Grouping(*groups, sigmoid=True, scale=scale),
        choice_bias=f"{at}.gate.e_score_correction_bias",
    )
    shared, count = [usual.separate(f"{at}.shared_experts")], c.size("n_shared_experts")
    return [
        usual.mlp(c, index, spellings=usual.expert_spellings(at), width=width, router=router),
        usual.mlp(c, index, spellings=shared, width=count * width, norm=None),
    ]
