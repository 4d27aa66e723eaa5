"""Weight matrices packed into the panels that csrc/abi.h describes."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...reference.formats.weight_codes import FP8, INT8, IntegerCode
from ...reference.formats.weight_formats import QuantizedWeight, Weight, WeightFormat
from ..native.abi import CONSTANTS
from ..native.call import Struct
from ..tensors import dense
from .call import Call
from .memory import lazy_zeros

WIDTH = CONSTANTS["kPanelWidth"]
CHUNK = CONSTANTS["kChunk"]
_CACHE_LINE = 64
_SIGN_OF_EACH_BYTE = 0x80808080
_LONGEST_VECTOR = 64  # bytes


def round_up(n: int, step: int) -> int:
    return -(-n // step) * step


class _Part(NamedTuple):
    """Where one of a row's parts lies in a panel."""

    dtype: torch.dtype
    width: int
    #: A feature's bytes lie in units of this many, and the first feature's at these offsets.
    unit: int
    offsets: Tensor
    #: The bits that are inverted in each unit.
    flip: int = 0


class Panels:
    """`count` matrices of one shape, zero until they are written."""

    def __init__(
        self,
        count: int,
        out_features: int,
        in_features: int,
        dtype: torch.dtype,
        format: WeightFormat | None,
    ) -> None:
        self.format, self.in_features = format, in_features
        self.features = round_up(out_features, WIDTH)
        self._parts, fields = (
            _quantized(format, in_features) if format else _plain(dtype, in_features)
        )
        self.data = lazy_zeros(count * self.features // WIDTH * fields["panel_bytes"]).view(
            count, -1
        )
        self._order = None
        if format and format.reordered:
            self._order = torch.arange(in_features, dtype=torch.int32, device="cpu").repeat(
                count, 1
            )
        sizes = {"in_features": in_features, "out_features": self.features}
        self._fields, self._mapped = fields | sizes, False

    @property
    def args(self) -> Struct:
        """Made anew, as a copy of a layer must not point to the original's memory."""
        return Struct("WeightArgs", {"panels": self.data, "order": self._order, **self._fields})

    def write(self, matrix: int, weight: Weight, first: int, run: int = WIDTH) -> None:
        """Packs `weight`'s rows from feature `first` on, `run` of them in every WIDTH features."""
        last = len(weight) - 1
        if first < 0 or first + last // run * WIDTH + last % run >= self.features:
            raise ValueError(f"{len(weight)} rows from row {first} do not fit in the weight")
        given = weight.format if isinstance(weight, QuantizedWeight) else None
        if given != self.format:
            raise ValueError(
                f"weight must be {self.format or 'a tensor'}, not {given or 'a tensor'}"
            )
        if not self._mapped:
            # One matrix lies in one or two huge pages, so packing would have a single thread clear
            # them while the others wait. This has every thread map its share of all the matrices.
            self.data.view(torch.int32).zero_()
            self._mapped = True
        sources = weight.named_parts if isinstance(weight, QuantizedWeight) else {"codes": weight}
        if self._order is not None:
            order = dense("order", sources["order"].contiguous(), torch.int32, 1, self.in_features)
            if int(order.min()) < 0 or int(order.max()) >= self.in_features:
                raise ValueError("a weight's order names an input feature that it does not have")
            self._order[matrix] = order[0]
        for name, part in self._parts.items():
            Call(
                "vk_pack",
                "PackArgs",
                source=dense(
                    "weight", sources[name].contiguous(), part.dtype, len(weight), part.width
                ),
                offsets=part.offsets,
                panels=self.data[matrix],
                rows=len(weight),
                row_bytes=part.width * part.dtype.itemsize,
                unit=part.unit,
                flip=part.flip,
                panel_bytes=self.data.shape[1] * WIDTH // self.features,
                first=first,
                run=run,
                run_stride=WIDTH,
            )()

    def read(self, matrix: int, features: Tensor) -> Tensor:
        """The rows of these output features, unpacked; in fp32 if they are quantized."""
        out = torch.empty(len(features), self.in_features, dtype=torch.float32, device="cpu")
        Call(
            "vk_unpack",
            "UnpackArgs",
            matrices=self.args,
            features=dense("features", features.contiguous(), torch.int64, len(out)),
            out=out,
            matrix=range(len(self.data))[matrix],
            rows=len(out),
        )()
        if self._order is not None:
            out = out.index_copy(1, self._order[matrix].long(), out)
        return out if self.format else out.to(self._parts["codes"].dtype)


def unsigned_values(format: WeightFormat | None) -> tuple[list[int], int]:
    """What kernels multiply for each code, if integers, and which of those stands for zero."""
    if not format or not (unit := format.code.unit):
        return [0], 0
    zero = round(-format.code.lowest / unit)
    return [round(value / unit) + zero for value in format.code.values], zero


#: A row's parts by name, and the fields of `WeightArgs` that the format decides.
_Layout = tuple[dict[str, _Part], dict[str, Any]]


def _plain(dtype: torch.dtype, in_features: int) -> _Layout:
    unit = 4 if dtype == torch.bfloat16 else 2
    offsets = _count(-(-in_features * 2 // unit)) * (WIDTH * unit)
    unused = "highest zero unit group header_bytes subheader_bytes zero_points minimums"
    return {"codes": _Part(dtype, in_features, unit, offsets)}, {
        **dict.fromkeys(unused.split(), 0),
        "table": None,
        "panel_bytes": round_up(in_features, CHUNK) * WIDTH * 2,
        "code": dtype,
        "bits": 16,
        "scale_dtype": dtype,
    }


def _quantized(format: WeightFormat, in_features: int) -> _Layout:
    code, row, chunks = format.code, format.row(in_features), -(-in_features // CHUNK)
    scales, in_chunk = WIDTH * format.scale_dtype.itemsize, CHUNK // (format.subgroup or CHUNK)
    header = scales * (1 + format.minimums) + WIDTH * format.zero_points
    subheader = WIDTH * in_chunk * (1 + format.minimums) * bool(format.subgroup)
    chunk_bytes, in_group = subheader + WIDTH * code.nbytes(CHUNK), format.group // CHUNK or chunks
    starts = _count(chunks) * chunk_bytes + (_count(chunks) // in_group + 1) * header
    headers, unit = starts[::in_group] - header, 2 if code == FP8 else 4

    def within_chunks(first: int, count: int, unit: int) -> Tensor:
        return (starts[:, None] + first + _count(count) * (WIDTH * unit)).flatten()

    codes = within_chunks(subheader, code.nbytes(CHUNK) // unit, unit)
    places: dict[str, tuple[int, Tensor, int]] = {
        "codes": (unit, codes, _SIGN_OF_EACH_BYTE * (code == INT8)),
        "scales": (format.scale_dtype.itemsize, headers, 0),
        "zeros": (1, headers + scales, 0),
        "minimums": (format.scale_dtype.itemsize, headers + scales, 0),
        "subscales": (1, within_chunks(0, in_chunk, 1), _SIGN_OF_EACH_BYTE),
        "subminimums": (1, starts + WIDTH, _SIGN_OF_EACH_BYTE),
    }
    (values, zero), table = unsigned_values(format), None
    if code.unit and not isinstance(code, IntegerCode):
        table = starts.new_tensor(values * (_LONGEST_VECTOR // len(values)), dtype=torch.uint8)
    kind = "kBlocks" if format.block == CHUNK else "kE4M3" if code == FP8 else "kInt8"
    return {name: _Part(dtype, width, *places[name]) for name, (dtype, width) in row.items()}, {
        "table": table,
        "panel_bytes": round_up(len(headers) * header + chunks * chunk_bytes, _CACHE_LINE),
        "code": CONSTANTS[kind],
        "bits": code.bits,
        "highest": max(values),
        "zero": zero,
        "unit": code.unit or 0,
        "group": format.group,
        "header_bytes": header,
        "subheader_bytes": subheader,
        "scale_dtype": format.scale_dtype,
        "zero_points": format.zero_points,
        "minimums": format.minimums,
    }


def _count(n: int) -> Tensor:
    return torch.arange(n, device="cpu")
