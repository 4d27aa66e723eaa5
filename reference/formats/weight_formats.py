"""Formats of quantized weights, and the weights themselves."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..precision import widen
from .weight_codes import FP8, INT4, INT6, INT8, MXFP4, PACKED_TOGETHER, Code, power_of_two

#: A group of activations or weights that has nothing larger counts as zeros.
NEGLIGIBLE = 2.0**-100


@dataclass(frozen=True)
class WeightFormat:
    """A weight is (code - zero point) * scale + minimum. A row has those for each `group` weights.

    Only codes with no negative values have minimums. Every kernel follows from these fields.
    """

    code: Code
    #: A multiple of `block`; 0 is the whole row.
    group: int
    #: bf16, fp16 or fp32; or uint8, for MXFP4's 2^(byte - 127).
    scale_dtype: torch.dtype
    #: Whether each group has its own zero point. Only int4 and int8 may.
    zero_points: bool = False
    #: If not 0, each run of this many weights has an int8 factor for its group's scale, and one for
    #: the minimum. It is 16 for int6, and 32 for the others.
    subgroup: int = 0
    #: Whether a matrix's columns are stored in an order of its own, as with GPTQ's act-order.
    reordered: bool = False

    def __post_init__(self) -> None:
        """Kernels lay out their memory by these fields, and have no case for any other."""
        code = self.code
        has_subgroups = code.bits < 8 and code != MXFP4 and not self.zero_points
        subgroups = (16,) if code == INT6 else (0, 32) if has_subgroups else (0,)
        if (
            self.group < 0
            or self.group % self.block
            or self.subgroup not in subgroups
            or (self.subgroup and not self.group)
            or (self.zero_points and code not in (INT4, INT8))
        ):
            raise ValueError(f"there is no weight format {self.name}")

    @property
    def name(self) -> str:
        group, subgroup = f"-g{self.group}" * bool(self.group), f"-s{self.subgroup}"
        options = subgroup * bool(self.subgroup) + "-zp" * self.zero_points
        return f"{self.code.name}{group}{options}{'-order' * self.reordered}"

    def __str__(self) -> str:
        return f"{self.name} with {self.scale_dtype} scales"

    @property
    def kind(self) -> str:
        """What kernels tell formats apart by: the code's name, unless they need to know more."""
        special = self.subgroup or self.reordered or (self.code == INT8 and self.block < 128)
        return self.name if special else self.code.name

    @property
    def block(self) -> int:
        """The input features that are summed before a scale is applied."""
        long = self.code == INT8 and self.group % 128 == 0 and not self.zero_points
        return 128 if long else least_group(self.code)

    @property
    def minimums(self) -> bool:
        return self.code.lowest == 0

    @property
    def quantizes_activations(self) -> bool:
        return self.code.unit is not None

    @property
    def uncut(self) -> int:
        """The columns that must stay together within a group."""
        return PACKED_TOGETHER if self.subgroup or self.code.bits % 4 else 2

    def groups(self, in_features: int) -> int:
        return -(-in_features // self.group) if self.group else 1

    def code_bytes(self, in_features: int) -> int:
        return self.code.nbytes(in_features)

    def row(self, in_features: int) -> dict[str, tuple[torch.dtype, int]]:
        """The dtype and the length of each of a row's parts, as `QuantizedWeight` names them."""
        groups = self.groups(in_features)
        subgroups = -(-in_features // self.subgroup) if self.subgroup else 0
        parts = {
            "codes": (torch.uint8, self.code_bytes(in_features)),
            "scales": (self.scale_dtype, groups),
            "zeros": (torch.uint8, groups * self.zero_points),
            "minimums": (self.scale_dtype, groups * self.minimums),
            "subscales": (torch.int8, subgroups),
            "subminimums": (torch.int8, subgroups * self.minimums),
        }
        return {name: part for name, part in parts.items() if part[1] or name == "codes"}

    def row_bytes(self, in_features: int) -> int:
        return sum(dtype.itemsize * length for dtype, length in self.row(in_features).values())

    def activations(self, x: Tensor) -> Tensor:
        """Widened `x`, as the weights see it.

        Every format but fp8 rounds each block of a row to integers from -127 to 127, times a scale.
        Both are found in fp32. A block with NaN or infinity becomes NaN.
        """
        if not self.quantizes_activations:
            return widen(x)
        blocks = in_groups(x.float(), self.block)
        codes, scale = to_int8(blocks, blocks.abs().amax(-1, keepdim=True))
        return (codes.to(widen(x).dtype) * scale).flatten(-2)[..., : x.shape[-1]]


def least_group(code: Code) -> int:
    """Every group of these codes is a multiple of it."""
    return 128 if code == FP8 else 32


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
    #: [..., out_features, groups], all three. Zero points are uint8, from the lowest code up.
    scales: Tensor
    zeros: Tensor | None = None
    minimums: Tensor | None = None
    #: int8 [..., out_features, subgroups], both.
    subscales: Tensor | None = None
    subminimums: Tensor | None = None
    #: int32 [..., 1, in_features]: the input feature of each stored column.
    order: Tensor | None = None

    @classmethod
    def empty(
        cls, format: WeightFormat, shape: Sequence[int], device: torch.device
    ) -> "QuantizedWeight":
        *rows, width = shape
        parts = {
            name: torch.empty(*rows, length, dtype=dtype, device=device)
            for name, (dtype, length) in format.row(width).items()
        }
        if format.reordered:
            plain = torch.arange(width, dtype=torch.int32, device=device)
            parts["order"] = plain.repeat(*rows[:-1], 1, 1)
        return cls(format, width, **parts)

    @classmethod
    def joined(cls, weights: Sequence["QuantizedWeight"], axis: int) -> "QuantizedWeight":
        """Matrices of one format: above each other on axis 0, or whole groups side by side on 1."""
        first, each = weights[0], [weight.named_parts for weight in weights]
        assert not first.format.reordered and {w.format for w in weights} == {first.format}
        width = sum(weight.in_features for weight in weights) if axis else first.in_features
        parts = {name: torch.cat([own[name] for own in each], axis) for name in each[0]}
        return cls(first.format, width, **parts)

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
    def named_parts(self) -> dict[str, Tensor]:
        return {name: part for name, part in vars(self).items() if isinstance(part, Tensor)}

    @property
    def parts(self) -> tuple[Tensor, ...]:
        return tuple(self.named_parts.values())

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The weights, computed in fp32 or fp64 and then rounded to `dtype`."""
        format, width, wide = (
            self.format,
            self.in_features,
            torch.promote_types(dtype, torch.float32),
        )
        run = format.subgroup or min(format.group or width, width)

        def of_each_run(factors: Tensor, subfactors: Tensor | None) -> Tensor:
            if subfactors is None:
                return factors.to(wide)[..., None]
            spread = factors.to(wide).repeat_interleave(format.group // run, -1)
            return (spread[..., : subfactors.shape[-1]] * subfactors)[..., None]

        values = in_groups(format.code.decode(self.codes)[..., :width], run)
        if self.zeros is not None:
            values = values - format.code.lowest - self.zeros[..., None]
        scales = power_of_two(self.scales.int() - 127) if format.code == MXFP4 else self.scales
        values = values * of_each_run(scales, self.subscales)
        if self.minimums is not None:
            values += of_each_run(self.minimums, self.subminimums)
        return self.from_stored(values.flatten(-2)[..., :width].to(dtype))

    def activations(self, x: Tensor) -> Tensor:
        """As the format's. The blocks are runs of stored columns."""
        return self.from_stored(self.format.activations(self.to_stored(x)))

    def to_stored(self, x: Tensor) -> Tensor:
        """[..., in_features], in the order of the stored columns."""
        return x if self.order is None else x.gather(-1, self.order.long().expand_as(x))

    def from_stored(self, x: Tensor) -> Tensor:
        return x if self.order is None else x.scatter(-1, self.order.long().expand_as(x), x)

    def columns(self, kept: range) -> "QuantizedWeight":
        """They start with a group, or lie within one and start at a multiple of `format.uncut`."""
        format, parts = self.format, {}
        assert not format.reordered
        before, own = format.row(kept.start), format.row(len(kept))
        for name, part in self.named_parts.items():
            first = before[name][1] if name in before else 0
            if name in ("scales", "zeros", "minimums"):
                first = kept.start // format.group if format.group else 0
            parts[name] = part[..., first : first + own[name][1]].contiguous()
        return QuantizedWeight(format, len(kept), **parts)

    def regrouped(self, group: int) -> "QuantizedWeight":
        """With this group size, if a row is one group either way; otherwise as it is."""
        same = self.format.groups(self.in_features) == 1 and not 0 < group < self.in_features
        if not same or group % least_group(self.format.code):
            return self
        return replace(self, format=replace(self.format, group=group))

    def map(self, change: Callable[[Tensor], Tensor]) -> "QuantizedWeight":
        """Applies to each part a change that leaves the last dimension alone."""
        parts = {name: change(part) for name, part in self.named_parts.items()}
        return QuantizedWeight(self.format, self.in_features, **parts)

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, index: Any) -> "QuantizedWeight":
        indices = index if isinstance(index, tuple) else (index,)
        if len(indices) < self.codes.ndim and not any(i is ... for i in indices):
            parts = {name: part[self._of(name, indices)] for name, part in self.named_parts.items()}
            if parts["codes"].ndim >= 2:
                return QuantizedWeight(self.format, self.in_features, **parts)
        raise IndexError("a quantized weight can only be cut into matrices of whole rows")

    def __setitem__(self, index: Any, other: Any) -> None:
        indices = index if isinstance(index, tuple) else (index,)
        for (name, mine), theirs in zip(self.named_parts.items(), other.parts, strict=True):
            mine[self._of(name, indices)] = theirs

    def _of(self, part: str, indices: tuple[Any, ...]) -> tuple[Any, ...]:
        """A matrix's rows share its order."""
        return indices[: self.codes.ndim - 2] if part == "order" else indices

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
    def formats(self) -> tuple[WeightFormat | None, ...]:
        """Of each of its matrices."""
        return (self.weights,)

    @property
    def quantization(self) -> str | None:
        if len(set(self.formats)) > 1:
            return "mixed"
        return self.weights.kind if self.weights else None

    @property
    def activations(self) -> str:
        """What its weights multiply: "int8", "exact" or "mixed"."""
        kinds = {"int8" if one and one.quantizes_activations else "exact" for one in self.formats}
        return kinds.pop() if len(kinds) == 1 else "mixed"
