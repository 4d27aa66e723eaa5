from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from ..precision import widen
from .activation import GELU


@dataclass(frozen=True)
class GateSpec:
    op: ClassVar[str] = "gate"
    width: int
    dtype: torch.dtype
    gelu: bool = False


def gated(x: Tensor, gate: Tensor, gelu: bool = False) -> Tensor:
    """x * sigmoid(gate), or x * GELU(gate) in its tanh form.

    Both are [tokens, width]. The result is rounded once, to x's dtype.
    """
    y, gate = widen(x), widen(gate)
    return (GELU(gate, y) if gelu else y * gate.sigmoid()).to(x.dtype)
