"""Validation of what users pass to the public ops."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from ..accelerated.tensors import has_dense_rows
from ..reference.formats.weight_codes import CODES
from ..reference.formats.weight_formats import QuantizedWeight, Weight
from ..registry import UnsupportedError

FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_INDEX_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)

#: A size, or the name of a dimension that may have any size.
Shape = Sequence[int | str]
Indices = Tensor | Sequence[int] | Sequence[Sequence[int]]


def positive_int(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise ValueError(f"{name} must be a positive integer, not {value!r}")
    return int(value)


def float_dtype(dtype: object) -> torch.dtype:
    if not isinstance(dtype, torch.dtype) or dtype not in FLOAT_DTYPES:
        raise ValueError(f"dtype must be one of {list(FLOAT_DTYPES)}, not {dtype!r}")
    return dtype


def usable_device(name: str | torch.device) -> torch.device:
    try:
        device = torch.device(name)
    except (TypeError, RuntimeError):
        raise ValueError(f"unknown device {name!r}; use one such as 'cpu' or 'cuda:0'") from None
    try:
        return torch.empty(0, device=device).device
    except (AssertionError, ImportError, RuntimeError) as error:  # it varies with torch's build
        cause = str(error).partition("\n")[0]
        raise UnsupportedError(f"device {str(device)!r} is not available: {cause}") from None


def quantization(name: object, *, optional: bool = True) -> Any:
    if not (name is None and optional) and not (isinstance(name, str) and name in CODES):
        raise ValueError(f"unknown quantization {name!r}; choose from {', '.join(CODES)}")
    return name


def weight(name: str, value: object, shape: Shape, device: torch.device | None = None) -> Weight:
    """Checks a floating-point tensor or a quantized weight."""
    if not isinstance(value, QuantizedWeight):
        return floats(name, value, shape, device)
    if device is not None and value.device != device:
        raise ValueError(f"{name} must be on {device}, not on {value.device}")
    _check_shape(name, value, shape)
    return value


def floats(
    name: str,
    value: object,
    shape: Shape | None,
    device: torch.device | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Checks a floating-point tensor, and returns it detached."""
    return tensor(name, value, (dtype,) if dtype else FLOAT_DTYPES, shape, device)


def tensor(
    name: str,
    value: object,
    dtypes: Sequence[torch.dtype],
    shape: Shape | None = None,
    device: torch.device | None = None,
) -> Tensor:
    """Checks a tensor, and returns it detached."""
    if not isinstance(value, Tensor) or value.layout != torch.strided:
        raise ValueError(f"{name} must be a dense tensor, not {type(value).__name__}")
    if value.dtype not in dtypes:
        wanted = (
            "bf16, fp16, fp32 or fp64" if dtypes is FLOAT_DTYPES else " or ".join(map(str, dtypes))
        )
        raise ValueError(f"{name} must be {wanted}, not {value.dtype}")
    if device is not None and value.device != device:
        raise ValueError(f"{name} must be on {device}, not on {value.device}")
    if shape is not None:
        _check_shape(name, value, shape)
    return value.detach().resolve_neg()


def integers(name: str, value: Indices, shape: Shape, device: torch.device) -> Tensor:
    """Checks integers, given as a tensor or a list, and reads none. Returns contiguous int64."""
    try:
        tensor = torch.as_tensor(value, device=device)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{name} must be an array of integers: {error}") from None
    if tensor.numel() and tensor.dtype not in _INDEX_DTYPES:
        raise ValueError(f"{name} must be integers, not {tensor.dtype}")
    _check_shape(name, tensor, shape)
    return tensor.long().contiguous()


def indices(
    name: str, value: Indices, shape: Shape, device: torch.device, low: int, high: int
) -> Tensor:
    """`integers` in low..high."""
    tensor = integers(name, value, shape, device)
    if tensor.numel():
        for extreme in map(int, tensor.aminmax()):
            if not low <= extreme <= high:
                raise ValueError(f"{name} must be from {low} to {high}, but has {extreme}")
    return tensor


def converted(name: str, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """`weight` in `dtype`, unless that would turn a finite value into infinity."""
    result = weight.to(dtype)
    narrower = torch.finfo(dtype).max < torch.finfo(weight.dtype).max
    if narrower and (result.isinf() & weight.isfinite()).any():
        raise ValueError(f"{name} has values too large for {dtype}")
    return result


def with_dense_rows(tensor: Tensor) -> Tensor:
    """Kernels take any stride between rows, so a slice of a fused projection is not copied."""
    return tensor if has_dense_rows(tensor) else tensor.contiguous()


def _check_shape(name: str, tensor: Weight, shape: Shape) -> None:
    sizes = zip(tensor.shape, shape, strict=False)
    if len(tensor.shape) != len(shape) or any(isinstance(n, int) and n != s for s, n in sizes):
        wanted = ", ".join(map(str, shape))
        raise ValueError(f"{name} must have shape [{wanted}], not {list(tensor.shape)}")
