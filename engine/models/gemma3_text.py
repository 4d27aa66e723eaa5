"""Gemma 3: norms before and after each block, GELU, and a RoPE for each type of layer."""

from collections.abc import Callable
from typing import Any

import torch

from ...reference.ops.activation import GELU
from ..blocks.attention import Attention, QkNorm
from ..blocks.block import Block
from ..blocks.feed_forward import FeedForward
from .common import usual
from .common.config import Config
from .common.description import Description

LAYER_TYPES = "full_attention", "sliding_attention"


def describe(c: Config) -> Description:
    c.norm_offset = 1
    score_scale = c.positive("query_pre_attn_scalar") ** -0.5

    def layer(index: int) -> list[Block]:
        rotary, qk_norm = c.rotary(c.layer_type(index, *LAYER_TYPES)), QkNorm(c.eps, offset=1)
        mixer = attention(c, index, rotary=rotary, score_scale=score_scale, qk_norm=qk_norm)
        return [mixer, mlp(c, index)]

    return decoder(c, layer)


def attention(c: Config, index: int, **differences: Any) -> Attention:
    after = usual.norm(c, f"{c.layer(index)}.post_attention_layernorm")
    own = {"window": c.window(index), "out_norm": after, **usual.biases(c)}
    return usual.attention(c, index, **own | differences)


def mlp(c: Config, index: int, **differences: Any) -> FeedForward:
    c.one_of("hidden_activation", "gelu_pytorch_tanh")
    norms = (usual.norm(c, f"{c.layer(index)}.{x}_feedforward_layernorm") for x in ("pre", "post"))
    own = dict(zip(("norm", "out_norm"), norms, strict=True))
    return usual.mlp(c, index, activation=GELU, **own | differences)


def decoder(c: Config, layer: Callable[[int], list[Block]]) -> Description:
    softcap = c["final_logit_softcapping"] and c.positive("final_logit_softcapping")
    return usual.decoder(c, layer, scale=embedding_scale(c, c.hidden), softcap=softcap)


def embedding_scale(c: Config, width: int) -> float:
    """The models were trained with this factor rounded to their weights' dtype."""
    return float(torch.tensor(width**0.5, dtype=c["dtype"] or torch.bfloat16, device="cpu"))
