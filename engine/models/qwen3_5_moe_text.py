"""Qwen3.5-MoE: Qwen3.5's mixers, with Qwen2-MoE's experts in every layer."""

from . import qwen2_moe, qwen3_5_text
from .common.config import Config
from .common.description import Description


def describe(c: Config) -> Description:
    c.one_of("norm_topk_prob", True)  # transformers passes over it
    return qwen3_5_text.decoder(c, lambda index: qwen2_moe.experts(c, index, renormalize=True))
