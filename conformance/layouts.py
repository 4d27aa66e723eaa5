"""The KV layouts that the kv_write and attention records cover."""

import torch
from torch import Tensor

from ..reference.kv_layout import KvLayout
from .buffers import POISON
from .values import DTYPES


def layouts(block_size: int, kv_heads: int, head_dim: int) -> list[KvLayout]:
    """Every layout of this geometry. Listing a format here enrols it in both records."""
    return [KvLayout(block_size, kv_heads, head_dim, dtype) for dtype in DTYPES]


def poisoned_pages(layout: KvLayout, blocks: int) -> Tensor:
    return torch.full((blocks, layout.page_bytes), POISON, dtype=torch.uint8)
