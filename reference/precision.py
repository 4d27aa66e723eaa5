import torch
from torch import Tensor


def widen(x: Tensor) -> Tensor:
    """`x` in the dtype that the reference computes in: fp32, or fp64 if it already is."""
    return x.to(torch.promote_types(x.dtype, torch.float32))
