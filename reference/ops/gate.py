from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from ..precision import widen


@dataclass(frozen=True)
class GateSpec:
    op: ClassVar[str] = "gate"
    width: int
    dtype: torch.dtype


def gated(x: Tensor, gate: Tensor) -> Tensor:
    """x * sigmoid(gate). Both are [tokens, width]. The result is rounded once, to x's dtype."""
    return (widen(x) * widen(gate).sigmoid()).to(x.dtype)
