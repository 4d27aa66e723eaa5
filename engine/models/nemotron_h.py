"""Nemotron-H and Nemotron 3: a layer is one of Mamba-2, attention, an MLP and experts.

There is no RoPE, and the MLPs have a squared ReLU and no gate.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from ...reference.ops.activation import SQUARED_RELU
from ..blocks.block import Block
from ..blocks.feed_forward import FeedForward, Fused, LatentExperts
from ..blocks.mamba import Mamba
from ..blocks.rotary import Rotary
from . import deepseek_v3, granitemoehybrid
from .common import usual
from .common.config import Config
from .common.description import Description


def describe(c: Config) -> Description:
    c.root, c.eps = "backbone", c.positive("layer_norm_epsilon")
    c.one_of("mlp_hidden_act", "relu2")
    c.one_of("mamba_hidden_act", "silu", "swish")
    still = Rotary(np.zeros(c.head_dim // 2), 1.0, c.size("max_position_embeddings"))

    def layer(index: int) -> list[Block]:
        at, norm = f"{c.layer(index)}.mixer", usual.norm(c, f"{c.layer(index)}.norm")
        match c.layer_type(index, "linear_attention", "full_attention", "mlp", "moe"):
            case "linear_attention":
                return [_mamba(c, at, layer=index, norm=norm)]
            case "full_attention":
                return [usual.attention(c, index, at=at, norm=norm, rotary=still, window=None)]
            case "mlp":
                return [_mlp(c, index, at, "intermediate_size", norm=norm)]
        shared = f"{at}.shared_experts", "moe_shared_expert_intermediate_size"
        return [_experts(c, index, at, norm=norm), _mlp(c, index, *shared, norm=None)]

    ends = {
        "norm": usual.norm(c, "backbone.norm_f"),
        "embedding_name": "backbone.embeddings.weight",
    }
    return replace(
        usual.decoder(c, layer, **ends),
        harmless_tensors=r"mtp\..*",  # they predict a second token
        renamed={"model.": "backbone.", "backbone.embedding.": "backbone.embeddings."},
    )


def _mamba(c: Config, at: str, **fields: Any) -> Mamba:
    return Mamba(
        hidden=c.hidden,
        at=at,
        heads=c.size("mamba_num_heads"),
        head_dim=c.size("mamba_head_dim"),
        groups=c.size("n_groups"),
        state_dim=c.size("ssm_state_size"),
        taps=c.size("conv_kernel"),
        eps=c.eps,
        step_limits=granitemoehybrid.step_limits(c),
        conv_bias=c.flag("use_conv_bias"),
        bias=c.flag("use_bias"),
        **fields,
    )


def _mlp(c: Config, index: int, at: str, width_key: str, **fields: Any) -> FeedForward:
    own = {
        "spellings": [usual.separate(at)],
        "width": c.size(width_key),
        "bias": c.flag("mlp_bias"),
    }
    return usual.mlp(c, index, activation=SQUARED_RELU, **own | fields)


def _experts(c: Config, index: int, at: str, **fields: Any) -> FeedForward:
    stacked = Fused(f"{at}.experts.up_proj", f"{at}.experts.down_proj")
    fields |= {"spellings": [usual.separate(f"{at}.experts.{{}}"), stacked], "bias": False}
    router = deepseek_v3.router(c, f"{at}.gate")
    experts = _mlp(c, index, at, "moe_intermediate_size", router=router, **fields)
    if c["moe_latent_size"] is None:
        return experts
    ends, latent = (f"{at}.fc1_latent_proj", f"{at}.fc2_latent_proj"), c.size("moe_latent_size")
    return LatentExperts(**vars(experts), latent=latent, ends=ends, ends_bias=c.flag("mlp_bias"))
