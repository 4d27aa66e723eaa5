"""Qwen3-Next: Qwen3.5's mixers with their projections interleaved, and Qwen2-MoE's experts."""

from functools import partial

from . import qwen2_moe, qwen3_5_text
from .common.config import Config
from .common.description import Description


def describe(c: Config) -> Description:
    interleaved = c.get("linear_projections_interleaved", True)  # in GGUF they are apart
    return qwen3_5_text.decoder(c, partial(qwen2_moe.feed_forward, c), interleaved=interleaved)
