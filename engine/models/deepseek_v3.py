"""DeepSeek-V3 and R1: latent attention, and experts that are routed in groups by sigmoids."""

import math
from collections.abc import Callable
from dataclasses import replace

from ...reference.ops.route import Grouping
from ..blocks.block import Block
from ..blocks.feed_forward import Router
from ..blocks.latent_attention import LatentAttention
from .common import usual
from .common.config import Config
from .common.description import Description


def describe(c: Config) -> Description:
    return decoder(c, lambda i: attention(c, i), lambda i: i < c["first_k_dense_replace"])


def decoder(
    c: Config, mixer: Callable[[int], Block], is_dense: Callable[[int], bool]
) -> Description:
    def layer(index: int) -> list[Block]:
        return [mixer(index), *([usual.mlp(c, index)] if is_dense(index) else _experts(c, index))]

    # A layer after the last one predicts a second token.
    drafting = rf"model\.layers\.{c['num_hidden_layers']}\..*"
    return replace(usual.decoder(c, layer), harmless_tensors=drafting)


def attention(c: Config, index: int) -> LatentAttention:
    heads, rope = c.size("num_attention_heads"), c["rope_parameters"]
    if c.size("num_key_value_heads") != heads:
        raise ValueError("in latent attention, num_key_value_heads must equal num_attention_heads")
    plain_dim, rope_dim = c.size("qk_nope_head_dim"), c.size("qk_rope_head_dim")
    rotary, gain = c.rotary(head_dim=rope_dim), 1.0
    if slope := rope.get("mscale_all_dim"):  # YaRN's gain, on the features that do not turn too
        gain += 0.1 * slope * math.log(max(rope["factor"], 1))
    return LatentAttention(
        hidden=c.hidden,
        layer=index,
        norm=usual.norm(c, f"{c.layer(index)}.input_layernorm"),
        at=f"{c.layer(index)}.self_attn",
        heads=heads,
        kv_rank=c.size("kv_lora_rank"),
        query_rank=None if c["q_lora_rank"] is None else c.size("q_lora_rank"),
        plain_dim=plain_dim,
        rope_dim=rope_dim,
        value_dim=c.size("v_head_dim"),
        rotary=rotary,
        interleaved=c.flag("rope_interleave"),
        score_scale=gain**2 / math.sqrt(plain_dim + rope_dim),
        bias=c.flag("attention_bias"),
    )


def router(c: Config, module: str) -> Router:
    # transformers passes over these, and the authors' code does not.
    for key, value in (
        ("scoring_func", "sigmoid"),
        ("topk_method", "noaux_tc"),
        ("moe_layer_freq", 1),
    ):
        c.one_of(key, value)
    groups, scale = (c.size("n_group"), c.size("topk_group")), c.positive("routed_scaling_factor")
    return usual.router(
        c,
        [module],
        "n_routed_experts",
        renormalize=c.flag("norm_topk_prob"),
        grouping=Grouping(*groups, sigmoid=True, scale=scale),
        choice_bias=f"{module}.e_score_correction_bias",
    )


def _experts(c: Config, index: int) -> list[Block]:
    at, width = f"{c.layer(index)}.mlp", c.size("moe_intermediate_size")
    routed = usual.expert_spellings(at)
    shared, count = [usual.separate(f"{at}.shared_experts")], c.size("n_shared_experts")
    return [
        usual.mlp(c, index, spellings=routed, width=width, router=router(c, f"{at}.gate")),
        usual.mlp(c, index, spellings=shared, width=count * width, norm=None),
    ]
