"""Formats of quantized weights, and the weights themselves."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..precision import widen
from .weight_codes import MXFP4, Code, IntegerCode, power_of_two

#: A group of activations or weights that has nothing larger counts as zeros.
NEGLIGIBLE = 2.0**-100


@dataclass(frozen=True)
class WeightFormat:
    """A weight is (code - zero point) * scale. A row has a scale for every `group` weights."""

    code: Code
    #: A multiple of `block`; 0 is the whole row.
    group: int
    #: bf16, fp16 or fp32; or uint8, for MXFP4's 2^(byte - 127).
    scale_dtype: torch.dtype
    #: Whether each group has its own zero point. Only int4 may.
    zero_points: bool = False

    @property
    def name(self) -> str:
        return f"{self.code.name}{f'-g{self.group}' * bool(self.group)}{'-zp' * self.zero_points}"

    def __str__(self) -> str:
        return f"{self.name} with {self.scale_dtype} scales"

    @property
    def block(self) -> int:
        """The input features that are summed before a scale is applied."""
        return 128 if self.code.bits == 8 else 32

    @property
    def quantizes_activations(self) -> bool:
        return isinstance(self.code, IntegerCode)

    def groups(self, in_features: int) -> int:
        return -(-in_features // self.group) if self.group else 1

    def code_bytes(self, in_features: int) -> int:
        return -(-in_features * self.code.bits // 8)

    def row_bytes(self, in_features: int) -> int:
        per_group = self.scale_dtype.itemsize + self.zero_points
        return self.code_bytes(in_features) + self.groups(in_features) * per_group

    def activations(self, x: Tensor) -> Tensor:
        """Widened `x`, as the weights see it.

        The integer formats round each block of a row to integers from -127 to 127, times a scale.
        Both are found in fp32. A block with NaN or infinity becomes NaN.
        """
        if not self.quantizes_activations:
            return widen(x)
        blocks = in_groups(x.float(), self.block)
        codes, scale = to_int8(blocks, blocks.abs().amax(-1, keepdim=True))
        return (codes.to(widen(x).dtype) * scale).flatten(-2)[..., : x.shape[-1]]


def to_int8(x: Tensor, largest: Tensor) -> tuple[Tensor, Tensor]:
    """The integers and the scale for fp32 activations whose largest magnitude is `largest`."""
    top, negligible = torch.full_like(largest, 127), largest < NEGLIGIBLE
    codes = (x * (top / largest).masked_fill(negligible, 0)).round()
    return codes, (largest / top).masked_fill(negligible, 0)


def in_groups(x: Tensor, size: int) -> Tensor:
    """[..., n] to [..., groups, size], padded with zeros."""
    groups = -(-x.shape[-1] // size)
    return torch.nn.functional.pad(x, (0, -x.shape[-1] % size)).reshape(*x.shape[:-1], groups, size)


@dataclass(frozen=True, eq=False, repr=False)
class QuantizedWeight:
    """A weight [..., out_features, in_features], as `quantized_weight` returns it.

    Indexing picks from the dimensions before the last, as a tensor's does.
    """

    format: WeightFormat
    in_features: int
    #: uint8 [..., out_features, bytes].
    codes: Tensor
    #: [..., out_features, groups], both; zero points are uint8.
    scales: Tensor
    zeros: Tensor | None = None

    @classmethod
    def empty(
        cls, format: WeightFormat, shape: Sequence[int], device: torch.device
    ) -> "QuantizedWeight":
        *rows, width = shape
        codes = torch.empty(*rows, format.code_bytes(width), dtype=torch.uint8, device=device)
        scales = codes.new_empty((*rows, format.groups(width)), dtype=format.scale_dtype)
        zeros = codes.new_empty(scales.shape) if format.zero_points else None
        return cls(format, width, codes, scales, zeros)

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.codes.shape[:-1], self.in_features))

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape[:-1]) * self.format.row_bytes(self.in_features)

    @property
    def parts(self) -> tuple[Tensor, ...]:
        return self.codes, self.scales, *(() if self.zeros is None else (self.zeros,))

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The weights, computed in fp32 or fp64 and then rounded to `dtype`."""
        code, width = self.format.code, self.in_features
        group = min(self.format.group or width, width)
        values = in_groups(code.decode(self.codes)[..., :width], group)
        if isinstance(code, IntegerCode) and self.zeros is not None:
            values = values + code.zero - self.zeros[..., None]
        scales = power_of_two(self.scales.int() - 127) if code == MXFP4 else self.scales
        scales = scales.to(torch.promote_types(dtype, torch.float32))
        return (values * scales[..., None]).flatten(-2)[..., :width].to(dtype)

    def regrouped(self, group: int) -> "QuantizedWeight":
        """With this group size, if a row is one group either way; otherwise as it is."""
        format = replace(self.format, group=group)
        same = self.format.groups(self.in_features) == format.groups(self.in_features) == 1
        return replace(self, format=format) if same and group % format.block == 0 else self

    def map(self, change: Callable[[Tensor], Tensor]) -> "QuantizedWeight":
        """Applies to each part a change that leaves the last dimension alone."""
        zeros = None if self.zeros is None else change(self.zeros)
        return replace(self, codes=change(self.codes), scales=change(self.scales), zeros=zeros)

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, index: Any) -> "QuantizedWeight":
        indices = index if isinstance(index, tuple) else (index,)
        touches_last = len(indices) >= self.codes.ndim or any(i is ... for i in indices)
        if touches_last or (picked := self.map(lambda part: part[index])).codes.ndim < 2:
            raise IndexError("a quantized weight can only be cut into matrices of whole rows")
        return picked

    def __setitem__(self, index: Any, other: Any) -> None:
        for mine, theirs in zip(self.parts, other.parts, strict=True):
            mine[index] = theirs

    def __repr__(self) -> str:
        return f"QuantizedWeight({self.format.name}, {list(self.shape)})"


Weight = Tensor | QuantizedWeight


def empty_weight(
    format: WeightFormat | None, dtype: torch.dtype, shape: Sequence[int], device: torch.device
) -> Any:
    if format:
        return QuantizedWeight.empty(format, shape, device)
    return torch.empty(tuple(shape), dtype=dtype, device=device)


def values_of(weight: Weight, dtype: torch.dtype | None = None) -> Tensor:
    """A weight as a tensor: by default in its own dtype, or in fp32 if it is quantized."""
    if isinstance(weight, QuantizedWeight):
        return weight.dequantize(dtype or torch.float32)
    return weight.to(dtype or weight.dtype)


def row_bytes(format: WeightFormat | None, dtype: torch.dtype, in_features: int) -> int:
    return format.row_bytes(in_features) if format else in_features * dtype.itemsize


class Weighted:
    """The base of a spec whose op has weights."""

    #: None is unquantized, in the activations' dtype.
    weights: WeightFormat | None

    @property
    def quantization(self) -> str | None:
        return self.weights.code.name if self.weights else None
