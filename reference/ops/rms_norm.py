from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from ..precision import widen


@dataclass(frozen=True)
class RmsNormSpec:
    op: ClassVar[str] = "rms_norm"
    width: int
    eps: float
    dtype: torch.dtype


def rms_norm(
    x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None, scale: float = 1.0
) -> Tensor:
    """x / sqrt(mean(x²) + eps) * weight, over the last dimension.

    x: [tokens, groups, width]; weight: [width]. With `residual` (x's shape, fp32 or wider), first
    adds scale * x to it in place, and normalizes it instead of x. The result has x's shape, and is
    rounded once, to x's dtype.
    """
    y = widen(x) if residual is None else residual.add_(widen(x), alpha=scale)
    y = y * torch.rsqrt(y.square().mean(-1, keepdim=True) + eps)
    return (y * weight.to(y.dtype)).to(x.dtype)
