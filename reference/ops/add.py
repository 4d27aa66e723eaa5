from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from ..precision import widen


@dataclass(frozen=True)
class AddSpec:
    op: ClassVar[str] = "add"
    width: int
    dtype: torch.dtype


def add(x: Tensor, total: Tensor, scale: float = 1.0, gain: float = 1.0) -> Tensor:
    """(total + scale * x) * gain. Both are [tokens, width]. The result is not yet rounded."""
    return widen(total).add(widen(x), alpha=scale) * gain
