"""The loops that show what a tier can do at best on this CPU."""

import torch
from torch import Tensor

from ...reference.formats.weight_formats import WeightFormat
from ..tensors import dense
from .call import Call
from .panels import unsigned_values


def stream_and_multiply(
    tier: str, data: Tensor, rounds: int, weights: WeightFormat | None = None
) -> float:
    """Reads `data` once, then does `rounds` rounds of those weights' multiply-adds.

    Returns the operations done.
    """
    result = torch.zeros(2, dtype=torch.float64)
    data = dense("data", data, torch.uint8, len(data))
    Call(
        f"vk_{tier}_ceiling",
        "CeilingArgs",
        data=data,
        result=result,
        bytes=len(data),
        rounds=rounds,
        highest=max(unsigned_values(weights)[0]),
    )()
    return float(result[0])
