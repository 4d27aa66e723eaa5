from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor


@dataclass(frozen=True)
class ReweightSpec:
    op: ClassVar[str] = "reweight"
    experts: int


def reweight(ids: Tensor, weights: Tensor, gains: Tensor) -> Tensor:
    """A router's fp32 weights, each times its expert's gain. An id of -1 keeps its weight.

    ids, weights: [tokens, top_k]; gains: [experts].
    """
    return weights.where(ids < 0, weights * gains[ids.long()])
