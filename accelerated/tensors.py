"""Checks of the tensors that a kernel is about to be given the addresses of."""

import torch
from torch import Tensor

_CPU = torch.device("cpu")


def rows(
    name: str, tensor: Tensor, dtype: torch.dtype, *shape: int, device: torch.device = _CPU
) -> Tensor:
    """Returns `tensor` if it has this dtype, shape and device, and `tensor[i]` is contiguous."""
    if (tensor.dtype, tensor.shape, tensor.device) != (dtype, shape, device):
        raise ValueError(
            f"{name} must be {dtype} {list(shape)} on {'the CPU' if device == _CPU else device}, "
            f"not {tensor.dtype} {list(tensor.shape)} on {tensor.device}"
        )
    if not tensor[:1].is_contiguous():
        raise ValueError(f"each row of {name} must be contiguous")
    return tensor


def dense(
    name: str, tensor: Tensor, dtype: torch.dtype, *shape: int, device: torch.device = _CPU
) -> Tensor:
    """Returns `tensor` if it has this dtype, shape and device, and is contiguous."""
    if not rows(name, tensor, dtype, *shape, device=device).is_contiguous():
        raise ValueError(f"{name} must be contiguous")
    return tensor
