"""LLM inference kernels that are checked against a PyTorch reference, and a small engine."""

from .ops.experts import Experts
from .ops.kv_cache import PagedKVCache, paged_attention
from .ops.linear import Linear
from .registry import UnsupportedError, notices

__all__ = [
    "Experts",
    "Linear",
    "PagedKVCache",
    "UnsupportedError",
    "notices",
    "paged_attention",
]
