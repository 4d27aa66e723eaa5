"""The public way to hand over a weight that is already quantized."""

import torch
from torch import Tensor

from ..reference.formats.weight_codes import CODES, FP8, INT4, INT8, MXFP4, Code
from ..reference.formats.weight_formats import QuantizedWeight, WeightFormat, least_group
from ..registry import UnsupportedError
from . import checks

_CODE_DTYPES = {INT8: torch.int8, FP8: torch.float8_e4m3fn, MXFP4: torch.uint8, INT4: torch.uint8}
_SCALE_DTYPES = torch.float32, torch.bfloat16, torch.float16
_E8M0_DTYPES = torch.uint8, torch.float8_e8m0fnu
_MX_BLOCK = 1, 32
_LARGEST_GROUP = 1 << 30


def quantized_weight(
    quantization: str,
    codes: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    *,
    block_shape: tuple[int, int] | None = None,
    in_features: int | None = None,
) -> QuantizedWeight:
    """A weight of (code - zero point) * scale, for `Linear` or `Experts`.

    codes: [..., N, K] of int8 or float8_e4m3fn; for mxfp4 and int4, uint8 [..., N, ceil(K / 2)],
    low nibble first, where an odd K needs `in_features`. int4 codes are unsigned, and their zero
    point is 8. int4 and int8 take `zero_points` of their codes' dtype, in the shape of the scales.

    scales: one for each block of `block_shape`, [..., ceil(N / rows), ceil(K / columns)]. Without
    it they are a scalar, [...], [..., 1, 1], [..., N] or [..., N, 1]; mxfp4's are E8M0 bytes for
    1 x 32.
    """
    code = CODES[checks.quantization(quantization, optional=False)]
    codes = checks.tensor("codes", codes, (_CODE_DTYPES[code],)).view(torch.uint8)
    if codes.ndim < 2 or not codes.numel():
        raise ValueError(f"codes must be [..., out_features, in_features], not {list(codes.shape)}")
    width = codes.shape[-1] * 8 // code.bits
    if in_features is not None:
        width = checks.positive_int("in_features", in_features)
        if -(-width * code.bits // 8) != codes.shape[-1]:
            raise ValueError(f"rows of {codes.shape[-1]} bytes do not hold {width} {code.name}")
    dtypes = _E8M0_DTYPES if code == MXFP4 else _SCALE_DTYPES
    scales = checks.tensor("scales", scales, dtypes, device=codes.device)
    scales = scales.view(torch.uint8) if code == MXFP4 else scales
    if zero_points is not None:
        zero_points = _zero_points(code, zero_points, scales)
    if scales.ndim and scales.shape in (codes.shape[:-1], codes.shape[:-2]):
        scales = scales.reshape(*scales.shape, *[1] * (codes.ndim - scales.ndim))
        zero_points = None if zero_points is None else zero_points.reshape(scales.shape)
    _require_numbers(code, codes, scales)

    *lead, height, _ = codes.shape
    rows, columns = _block_shape(code, block_shape, scales, height, width)
    wanted = [*lead, -(-height // rows), -(-width // columns)]
    if list(scales.shape) != wanted and (scales.numel() != 1 or wanted[-2:] != [1, 1]):
        hint = "" if block_shape or code == MXFP4 else "; for groups or blocks, pass block_shape"
        raise ValueError(f"scales must have shape {wanted}, not {list(scales.shape)}{hint}")
    group = columns if block_shape or code == MXFP4 else 0
    format = weight_format(code, group, width, scales.dtype, zero_points is not None)
    block_of_row = torch.arange(height, device=codes.device) // min(rows, height)

    def for_each_row(part: Tensor) -> Tensor:
        return (part.reshape(()).expand(wanted) if part.numel() == 1 else part)[
            ..., block_of_row, :
        ]

    zeros = None if zero_points is None else for_each_row(zero_points)
    return QuantizedWeight(format, width, codes, for_each_row(scales), zeros)


def weight_format(
    code: Code, group: int, in_features: int, scale_dtype: torch.dtype, zero_points: bool = False
) -> WeightFormat:
    """The format with a scale for every `group` of `in_features` weights; 0 is all of them."""
    if group % least_group(code) == 0 and group <= _LARGEST_GROUP:
        return WeightFormat(code, group, scale_dtype, zero_points)
    if group >= in_features:
        return WeightFormat(code, 0, scale_dtype, zero_points)
    raise UnsupportedError(
        f"{code.name} with a scale for every {group} weights is not implemented; "
        f"use a multiple of {least_group(code)}, or the whole row"
    )


def _zero_points(code: Code, value: Tensor, scales: Tensor) -> Tensor:
    if code not in (INT4, INT8):
        raise UnsupportedError(f"zero points are implemented for int4 and int8, not {code.name}")
    zeros = checks.tensor("zero_points", value, (_CODE_DTYPES[code],), device=scales.device)
    if zeros.shape != scales.shape:
        raise ValueError(
            f"zero_points must have the scales' shape {list(scales.shape)}, not {list(zeros.shape)}"
        )
    if code == INT8:
        return zeros.view(torch.uint8) ^ 0x80
    if (zeros > 15).any():
        raise ValueError(f"zero_points must be from 0 to 15, but has {int(zeros.max())}")
    return zeros


def _require_numbers(code: Code, codes: Tensor, scales: Tensor) -> None:
    """Kernels decode with no case for NaN."""
    if code == FP8 and (int(codes.max()) == 0xFF or int(codes.view(torch.int8).max()) == 0x7F):
        raise ValueError("codes has NaN")
    if (scales == 0xFF).any() if code == MXFP4 else not scales.isfinite().all():
        raise ValueError("scales has NaN or infinity")


def _block_shape(
    code: Code, given: object, scales: Tensor, height: int, width: int
) -> tuple[int, int]:
    if given is None:
        per_row = scales.ndim >= 2 and scales.shape[-2] > 1
        return _MX_BLOCK if code == MXFP4 else (1 if per_row else height, width)
    if not isinstance(given, tuple | list) or len(given) != 2:
        raise ValueError(f"block_shape must be (rows, columns), not {given!r}")
    rows, columns = (checks.positive_int("each size of block_shape", size) for size in given)
    if code == MXFP4 and (rows, columns) != _MX_BLOCK:
        raise ValueError(f"mxfp4's block_shape is {_MX_BLOCK}, not {given!r}")
    return rows, columns
