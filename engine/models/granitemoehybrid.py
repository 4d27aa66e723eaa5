"""Granite 4: Mamba-2 or attention in each layer, and then an MLP, with or without experts."""

import math

from ..blocks.block import Block
from ..blocks.feed_forward import Fused
from ..blocks.mamba import Mamba
from . import granite, granitemoe
from .common import usual
from .common.config import Config
from .common.description import Description

#: As transformers saves them now, and as they were published.
_MAMBA, _ATTENTION = ("linear_attention", "mamba"), ("full_attention", "attention")


def describe(c: Config) -> Description:
    scale, score_scale = c.positive("residual_multiplier"), c.positive("attention_multiplier")
    c.one_of("normalization_function", "rmsnorm")
    positions = c.one_of("position_embedding_type", None, "nope", "rope")
    rotary = c.rotary() if positions == "rope" else c.rotary().still()

    def mixer(index: int) -> Block:
        if c.layer_type(index, *_MAMBA, *_ATTENTION) in _MAMBA:
            return _mamba(c, index, scale)
        scales = {"scale": scale, "score_scale": score_scale}
        return usual.attention(c, index, window=None, rotary=rotary, **scales, **usual.biases(c))

    def layer(index: int) -> list[Block]:
        at = f"{c.layer(index)}.shared_mlp"
        fused = Fused(f"{at}.input_linear.weight", f"{at}.output_linear.weight")
        spellings = fused, usual.separate(at)
        width = c.size("shared_intermediate_size")
        blocks = [mixer(index), usual.mlp(c, index, scale=scale, spellings=spellings, width=width)]
        if c["num_local_experts"]:
            blocks.append(granitemoe.experts(c, index, scale=scale, norm=None))
        return blocks

    return granite.decoder(c, layer)


def step_limits(c: Config) -> tuple[float, float]:
    if len(limits := c.get("time_step_limit") or (0.0, math.inf)) != 2:
        raise ValueError(f"time_step_limit must be two numbers, not {list(limits)}")
    return limits[0], limits[1]


def _mamba(c: Config, index: int, scale: float) -> Mamba:
    return Mamba(
        hidden=c.hidden,
        layer=index,
        norm=usual.norm(c, f"{c.layer(index)}.input_layernorm"),
        scale=scale,
        at=f"{c.layer(index)}.mamba",
        heads=c.size("mamba_n_heads"),
        head_dim=c.size("mamba_d_head"),
        groups=c.size("mamba_n_groups"),
        state_dim=c.size("mamba_d_state"),
        taps=c.size("mamba_d_conv"),
        eps=c.eps,
        step_limits=step_limits(c),
        conv_bias=c.flag("mamba_conv_bias"),
        bias=c.flag("mamba_proj_bias"),
    )
