from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from ..precision import widen


@dataclass(frozen=True)
class RopeSpec:
    op: ClassVar[str] = "rope"
    head_dim: int
    dtype: torch.dtype


def rope(x: Tensor, positions: Tensor, table: Tensor, affine: Tensor | None = None) -> Tensor:
    """Rotates element i of each head with element i + head_dim / 2.

    x: [tokens, heads, head_dim]; positions: [tokens]; table: [positions, head_dim], a position's
    cosines and then its sines. affine: [2, heads, head_dim], a shift to subtract from the rotated
    heads and a gain to multiply them by. The result is rounded once, to x's dtype.
    """
    low, high = widen(x).chunk(2, dim=-1)
    cos, sin = table[positions, None].to(low.dtype).chunk(2, dim=-1)
    y = torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)
    return (y if affine is None else (y - affine[0]) * affine[1]).to(x.dtype)
