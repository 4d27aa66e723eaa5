from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from .precision import widen


@dataclass(frozen=True)
class RopeSpec:
    op: ClassVar[str] = "rope"
    head_dim: int
    dtype: torch.dtype


def rope(x: Tensor, positions: Tensor, table: Tensor) -> Tensor:
    """Rotates element i of each head with element i + head_dim / 2.

    x: [tokens, heads, head_dim]; positions: [tokens]; table: [positions, head_dim], a position's
    cosines and then its sines. The result has x's shape, and is rounded once, to x's dtype.
    """
    low, high = widen(x).chunk(2, dim=-1)
    cos, sin = table[positions, None].to(low.dtype).chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(x.dtype)
