"""Gemma 3: norms before and after each block, GELU, and a RoPE for each type of layer."""

import torch

from ...reference.ops.activation import GELU
from ...registry import UnsupportedError
from ..blocks.attention import QkNorm
from ..blocks.block import Block
from .common import usual
from .common.config import Config
from .common.description import Description


def describe(c: Config) -> Description:
    if (activation := c["hidden_activation"]) != "gelu_pytorch_tanh":
        raise UnsupportedError(f"hidden_activation {activation!r} is not implemented")
    c.norm_offset = 1

    def layer(index: int) -> list[Block]:
        at, kind = c.layer(index), c.layer_type(index, "full_attention", "sliding_attention")
        attention = usual.attention(
            c,
            index,
            window=c.window(index),
            rotary=c.rotary(layer_type=kind),
            score_scale=c.positive("query_pre_attn_scalar") ** -0.5,
            qk_norm=QkNorm(c.eps, offset=1),
            out_norm=usual.norm(c, f"{at}.post_attention_layernorm"),
            **usual.biases(c),
        )
        mlp = usual.mlp(
            c,
            index,
            activation=GELU,
            norm=usual.norm(c, f"{at}.pre_feedforward_layernorm"),
            out_norm=usual.norm(c, f"{at}.post_feedforward_layernorm"),
        )
        return [attention, mlp]

    # The models were trained with this factor rounded to their weights' dtype.
    scale = torch.tensor(c.hidden**0.5, dtype=c["dtype"] or torch.bfloat16, device="cpu")
    return usual.decoder(c, layer, scale=float(scale))
