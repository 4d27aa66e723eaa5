"""Weight matrices packed into the panels that csrc/abi.h describes."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...reference.formats.weight_codes import FP8, INT4, INT8, MXFP4
from ...reference.formats.weight_formats import QuantizedWeight, Weight, WeightFormat
from ..native.abi import CONSTANTS, DTYPES
from ..tensors import dense
from .call import Call
from .memory import lazy_zeros

WIDTH = CONSTANTS["kPanelWidth"]
CHUNK = CONSTANTS["kChunk"]
CODE_IDS = {
    INT8: CONSTANTS["kInt8"],
    FP8: CONSTANTS["kE4M3"],
    MXFP4: CONSTANTS["kMxfp4"],
    INT4: CONSTANTS["kInt4"],
}
_CACHE_LINE = 64
_SIGN_OF_EACH_BYTE = 0x80808080


def round_up(n: int, step: int) -> int:
    return -(-n // step) * step


class _Part(NamedTuple):
    """Where a row's codes, scales or zero points lie in a panel."""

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
        bits = format.code.bits if format else 16
        header = WIDTH * (format.scale_dtype.itemsize + format.zero_points) if format else 0
        groups = format.groups(in_features) if format else 1
        codes = round_up(in_features, CHUNK) * WIDTH * bits // 8
        self.panel_bytes = round_up(groups * header + codes, _CACHE_LINE)
        #: Of `WeightArgs`.
        self.fields = {
            "code": CODE_IDS[format.code] if format else DTYPES[dtype],
            "bits": bits,
            "group": format.group if format else 0,
            "header_bytes": header,
            "scale_dtype": format.scale_dtype if format else dtype,
            "zero_points": bool(format and format.zero_points),
        }
        self._parts = (
            _quantized(format, in_features, header) if format else _plain(dtype, in_features)
        )
        self.data = lazy_zeros(count * self.features // WIDTH * self.panel_bytes).view(count, -1)
        self._mapped = False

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
        sources = weight.parts if isinstance(weight, QuantizedWeight) else (weight,)
        for part, source in zip(self._parts, sources, strict=True):
            Call(
                "vk_pack",
                "PackArgs",
                source=dense("weight", source.contiguous(), part.dtype, len(weight), part.width),
                offsets=part.offsets,
                panels=self.data[matrix],
                rows=len(weight),
                row_bytes=part.width * part.dtype.itemsize,
                unit=part.unit,
                flip=part.flip,
                panel_bytes=self.panel_bytes,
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
            panels=self.data[matrix],
            features=dense("features", features.contiguous(), torch.int64, len(out)),
            out=out,
            rows=len(out),
            in_features=self.in_features,
            out_features=self.features,
            panel_bytes=self.panel_bytes,
            **self.fields,
        )()
        return out if self.format else out.to(self._parts[0].dtype)


def _plain(dtype: torch.dtype, in_features: int) -> list[_Part]:
    unit = 4 if dtype == torch.bfloat16 else 2
    return [_Part(dtype, in_features, unit, _units(in_features * 2, unit) * (WIDTH * unit))]


def _quantized(format: WeightFormat, in_features: int, header: int) -> list[_Part]:
    unit, nbytes = 2 if format.code == FP8 else 4, format.code_bytes(in_features)
    units, groups = _units(nbytes, unit), format.groups(in_features)
    units_in_group = format.code_bytes(format.group) // unit or len(units)
    codes = units * (WIDTH * unit) + (units // units_in_group + 1) * header
    headers = codes[::units_in_group] - header
    parts = [
        _Part(torch.uint8, nbytes, unit, codes, _SIGN_OF_EACH_BYTE if format.code == INT8 else 0),
        _Part(format.scale_dtype, groups, format.scale_dtype.itemsize, headers),
        _Part(torch.uint8, groups, 1, headers + (header - WIDTH)),
    ]
    return parts[: 2 + format.zero_points]


def _units(nbytes: int, unit: int) -> Tensor:
    return torch.arange(-(-nbytes // unit), device="cpu")
