from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor


@dataclass(frozen=True)
class SoftcapSpec:
    op: ClassVar[str] = "softcap"
    width: int


def softcap(x: Tensor, cap: float) -> Tensor:
    """cap * tanh(x / cap), for fp32 logits [rows, width] and a positive cap."""
    return cap * (x / cap).tanh()
