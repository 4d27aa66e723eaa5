"""The loops that show what a tier can do at best on this CPU."""

import torch
from torch import Tensor

from ..tensors import dense
from .call import Call


def stream_and_multiply(tier: str, data: Tensor, rounds: int) -> float:
    """Reads `data` once, then does `rounds` rounds of multiply-adds. Returns the FLOPs done."""
    result = torch.zeros(2, dtype=torch.float64)
    data = dense("data", data, torch.uint8, len(data))
    Call(
        f"vk_{tier}_ceiling",
        "CeilingArgs",
        data=data,
        result=result,
        bytes=len(data),
        rounds=rounds,
    )()
    return float(result[0])
