"""GGUF's block types as weight formats. Reading one moves its codes, and changes no value.

A block is a row's run of 32 or 256 weights. Each type is its format, and where its parts lie.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from gguf import GGML_QUANT_SIZES, quants
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from ....reference.formats.weight_codes import INT4, INT5, INT6, INT8, IQ4, MXFP4, UINT4, UINT5
from ....reference.formats.weight_formats import QuantizedWeight, Weight, WeightFormat

_F16 = torch.float16
_FLOATS = {Type.F32: torch.float32, Type.F16: _F16, Type.BF16: torch.bfloat16}
#: What a type with no format of its own is rounded to. That loses far less than such a type has.
_WIDER = Type.Q8_0

#: By the names that `QuantizedWeight` gives them, [blocks, any], with one code in each byte.
Parts = dict[str, Tensor]


class _Layout(NamedTuple):
    format: WeightFormat
    #: The bytes of each field of a block, and what makes the parts of those fields.
    fields: tuple[int, ...]
    parts: Callable[..., Parts]


def _fields_of(packed: Tensor, bits: int, run: int) -> Tensor:
    """One in each byte. A `run` of bytes has a run of fields in its lowest bits, and so on."""
    runs, mask = packed.contiguous().view(len(packed), -1, run), (1 << bits) - 1
    return torch.stack([runs >> low & mask for low in range(0, 8, bits)], 2).flatten(1)


def _halves(field: Tensor) -> Tensor:
    return field.contiguous().view(_F16)


def _small(scale: Tensor, codes: Tensor) -> Parts:
    return {"codes": _fields_of(codes, 4, 16), "scales": _halves(scale)}


def _small_5(scale: Tensor, high: Tensor, low: Tensor) -> Parts:
    parts = _small(scale, low)
    return parts | {"codes": parts["codes"] | _fields_of(high, 1, 1) << 4}


def _with_minimum(parts: Callable[..., Parts]) -> Callable[..., Parts]:
    return lambda scale, minimum, *rest: parts(scale, *rest) | {"minimums": _halves(minimum)}


def _q4_k(scale: Tensor, minimum: Tensor, factors: Tensor, codes: Tensor) -> Parts:
    """The first four factors of each kind have a byte each, whose top bits are the last four's."""
    whole, nibbles = factors[:, :8], _fields_of(factors[:, 8:], 4, 4)
    both = torch.cat([(whole & 63).view(-1, 2, 4), (nibbles | whole >> 6 << 4).view(-1, 2, 4)], 2)
    return {
        "codes": _fields_of(codes, 4, 32),
        "scales": _halves(scale),
        "minimums": -_halves(minimum),
        "subscales": both[:, 0].view(torch.int8),
        "subminimums": both[:, 1].view(torch.int8),
    }


def _q5_k(scale: Tensor, minimum: Tensor, factors: Tensor, high: Tensor, low: Tensor) -> Parts:
    parts = _q4_k(scale, minimum, factors, low)
    return parts | {"codes": parts["codes"] | _fields_of(high, 1, 32) << 4}


def _q6_k(low: Tensor, high: Tensor, factors: Tensor, scale: Tensor) -> Parts:
    codes = _fields_of(low, 4, 64) | _fields_of(high, 2, 32) << 4
    return {"codes": codes, "scales": _halves(scale), "subscales": factors.view(torch.int8)}


def _q3_k(high: Tensor, low: Tensor, nibbles: Tensor, tops: Tensor, scale: Tensor) -> Parts:
    """Its codes are -4 to 3, so they are Q6_K's with room to spare."""
    codes = (_fields_of(low, 2, 32) | _fields_of(high, 1, 32) << 2) + (INT6.zero - 4)
    factors = _fields_of(nibbles, 4, 8) | _fields_of(tops, 2, 4) << 4
    return {"codes": codes, "scales": _halves(scale), "subscales": factors.view(torch.int8) - 32}


def _iq4_xs(scale: Tensor, tops: Tensor, nibbles: Tensor, codes: Tensor) -> Parts:
    factors = _fields_of(nibbles, 4, 1) | _fields_of(tops, 2, 1) << 4
    return _small(scale, codes) | {"subscales": factors.view(torch.int8) - 32}


_Q6_K = WeightFormat(INT6, 256, _F16, subgroup=16)
_LAYOUTS = {
    Type.Q8_0: _Layout(
        WeightFormat(INT8, 32, _F16),
        (2, 32),
        lambda scale, codes: {"codes": codes, "scales": _halves(scale)},
    ),
    Type.Q4_0: _Layout(WeightFormat(INT4, 32, _F16), (2, 16), _small),
    Type.Q4_1: _Layout(WeightFormat(UINT4, 32, _F16), (2, 2, 16), _with_minimum(_small)),
    Type.Q5_0: _Layout(WeightFormat(INT5, 32, _F16), (2, 4, 16), _small_5),
    Type.Q5_1: _Layout(WeightFormat(UINT5, 32, _F16), (2, 2, 4, 16), _with_minimum(_small_5)),
    Type.Q3_K: _Layout(_Q6_K, (32, 64, 8, 4, 2), _q3_k),
    Type.Q4_K: _Layout(WeightFormat(UINT4, 256, _F16, subgroup=32), (2, 2, 12, 128), _q4_k),
    Type.Q5_K: _Layout(WeightFormat(UINT5, 256, _F16, subgroup=32), (2, 2, 12, 32, 128), _q5_k),
    Type.Q6_K: _Layout(_Q6_K, (128, 64, 16, 2), _q6_k),
    Type.IQ4_NL: _Layout(WeightFormat(IQ4, 32, _F16), (2, 16), _small),
    Type.IQ4_XS: _Layout(WeightFormat(IQ4, 256, _F16, subgroup=32), (2, 2, 4, 128), _iq4_xs),
    Type.MXFP4: _Layout(
        WeightFormat(MXFP4, 32, torch.uint8),
        (1, 16),
        lambda scale, codes: {"codes": _fields_of(codes, 4, 16), "scales": scale},
    ),
}


def format_of(type: Type) -> WeightFormat | None:
    """What `read_rows` gives. None is a tensor of floats."""
    return None if type in _FLOATS else _LAYOUTS.get(type, _LAYOUTS[_WIDER]).format


def is_native(type: Type) -> bool:
    """Whether its format takes about the memory that the file does."""
    return type in _FLOATS or (type in _LAYOUTS and type != Type.Q3_K)


def read_rows(type: Type, raw: Tensor) -> Weight:
    """raw: uint8 [rows, whole blocks]. A type that `gguf` cannot decode is NotImplementedError."""
    if type in _FLOATS:
        return raw.contiguous().view(_FLOATS[type])
    if type not in _LAYOUTS:
        values = quants.dequantize(raw.numpy(), type)
        return read_rows(_WIDER, torch.from_numpy(quants.quantize(values, _WIDER)))
    (format, fields, parts_of), (weights, nbytes) = _LAYOUTS[type], GGML_QUANT_SIZES[type]
    blocks = raw.reshape(-1, nbytes)
    parts = {n: p.reshape(len(raw), -1) for n, p in parts_of(*blocks.split(fields, 1)).items()}
    parts["codes"] = format.code.pack(parts["codes"])
    weight = QuantizedWeight(format, len(blocks) // len(raw) * weights, **parts)
    for part in (weight.scales, weight.minimums):
        if part is not None and ((part == 0xFF) if type == Type.MXFP4 else ~part.isfinite()).any():
            raise ValueError("a scale is NaN or infinite")
    return weight
