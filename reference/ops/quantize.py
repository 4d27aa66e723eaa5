"""Converts weights to a quantized format, choosing each group's scale by the error it leaves."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from ..formats.weight_codes import FP8, INT4, INT8, MXFP4, exponent_of, power_of_two
from ..formats.weight_formats import NEGLIGIBLE, QuantizedWeight, WeightFormat, in_groups

#: What `quantization=` converts to.
CONVERSIONS = {
    "int8": WeightFormat(INT8, 128, torch.bfloat16),
    "fp8": WeightFormat(FP8, 128, torch.bfloat16),
    "mxfp4": WeightFormat(MXFP4, 32, torch.uint8),
    "int4": WeightFormat(INT4, 32, torch.bfloat16),
}

#: The scales that are tried, as factors of a group's extreme weight. The first is plain rounding's.
CANDIDATES = {
    "int8": (1 / 127,),
    # A float code is as fine in every binade, so these only move the weights between its values.
    "fp8": tuple(2 ** (i / 16) / 448 for i in range(16)),
    "mxfp4": (1 / 4, 1 / 2),
    # The scale's sign sends the extreme to the negative side, which has one more code.
    "int4": tuple(-1 / (8 + step / 6) for step in (0, *range(1, 8), *range(-8, 0))),
}

_AT_ONCE = 1 << 20  # weights


@dataclass(frozen=True)
class QuantizeSpec:
    op: ClassVar[str] = "quantize"
    quantization: str


def quantize(weight: Tensor, quantization: str) -> QuantizedWeight:
    """weight: finite [rows, in_features], which is read as fp32.

    Every step is one fp32 operation and errors are summed in the order of the weights, so that
    every kernel gives the same bits. The first of equally good scales wins.
    """
    result = QuantizedWeight.empty(CONVERSIONS[quantization], weight.shape, weight.device)
    step = max(1, _AT_ONCE // weight.shape[1])
    for first in range(0, len(weight), step):
        rows = slice(first, first + step)
        result.codes[rows], result.scales[rows] = _quantize(weight[rows].float(), result.format)
    return result


def _quantize(weight: Tensor, format: WeightFormat) -> tuple[Tensor, Tensor]:
    code, groups = format.code, in_groups(weight, format.group)
    high, low = groups.amax(-1, keepdim=True), groups.amin(-1, keepdim=True)
    largest = torch.maximum(high, -low)
    extreme = torch.where(high >= -low, high, low) if code == INT4 else largest
    scales = extreme * weight.new_tensor(CANDIDATES[code.name])
    scales = power_of_two(exponent_of(scales)) if code == MXFP4 else scales.bfloat16().float()
    scales = scales.masked_fill(largest < NEGLIGIBLE, 0)
    inverses = scales.reciprocal().masked_fill(largest < NEGLIGIBLE, 0)

    # A large weight's error counts for more. Plain least squares clips those, and so shrinks rows.
    errors = torch.zeros_like(scales)
    for column in groups.split(1, dim=-1):
        miss = column * inverses
        importance = miss[..., :1] * miss[..., :1] + code.highest**2 / 4
        miss -= code.nearest(miss)
        errors += miss * miss * importance
    relative = scales * inverses[..., :1]
    best = (errors * (relative * relative)).argmin(-1, keepdim=True)

    codes = code.encode(groups * inverses.gather(-1, best)).flatten(1)[:, : weight.shape[1]]
    scales = scales.gather(-1, best).squeeze(-1)
    stored = exponent_of(scales) + 127 if code == MXFP4 else scales
    return code.pack(codes), stored.to(format.scale_dtype)
