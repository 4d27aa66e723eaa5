"""GGUF's block types as weight formats. Reading one moves its codes, and changes no value.

A block is a row's run of 32 or 256 weights. Each type is its format, and where its parts lie.
"""

from collections.abc import Callable
from functools import cache

import torch
from gguf import GGML_QUANT_SIZES, quants
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from ....ops.catalog import CPU, best_on_cpu
from ....ops.definitions import RepackKernel
from ....reference.formats.weight_codes import INT4, INT5, INT6, INT8, IQ4, MXFP4, UINT4, UINT5
from ....reference.formats.weight_formats import QuantizedWeight, Weight, WeightFormat
from ....reference.ops.repack import RepackSpec, fields_of

_F16 = torch.float16
_FLOATS = {Type.F32: torch.float32, Type.F16: _F16, Type.BF16: torch.bfloat16}
#: What a type with no format of its own is rounded to. That loses far less than such a type has.
_WIDER = Type.Q8_0

#: By the names that `QuantizedWeight` gives them, [blocks, any].
Parts = dict[str, Tensor]


def _half(blocks: Tensor, first: int) -> Tensor:
    return blocks.view(_F16)[:, first // 2].contiguous()


def _scaled(blocks: Tensor) -> Parts:
    return {"scales": _half(blocks, 0)}


def _with_minimums(blocks: Tensor) -> Parts:
    return _scaled(blocks) | {"minimums": _half(blocks, 2)}


def _q8_0(blocks: Tensor) -> Parts:
    return _scaled(blocks) | {"codes": blocks[:, 2:]}


def _q4_k(blocks: Tensor) -> Parts:
    """The first four factors of each kind have a byte each, whose top bits are the last four's."""
    *firsts, nibbles = blocks.view(torch.int32)[:, 1:4].T.contiguous()
    subscales, subminimums = (
        torch.stack([own & 0x3F3F3F3F, nibbles >> 4 * i & 0x0F0F0F0F | own >> 2 & 0x30303030], 1)
        for i, own in enumerate(firsts)
    )
    return _scaled(blocks) | {
        "minimums": -_half(blocks, 2),
        "subscales": subscales.view(torch.int8),
        "subminimums": subminimums.view(torch.int8),
    }


def _q6_k(blocks: Tensor) -> Parts:
    return {"scales": _half(blocks, 208), "subscales": blocks[:, 192:208].view(torch.int8)}


def _q3_k(blocks: Tensor) -> Parts:
    """Its codes are -4 to 3, so they are Q6_K's with room to spare."""
    high, low, nibbles, tops, _ = blocks.split([32, 64, 8, 4, 2], 1)
    codes = (fields_of(low, 2, 32) | fields_of(high, 1, 32) << 2) + (INT6.zero - 4)
    factors = (fields_of(nibbles, 4, 8) | fields_of(tops, 2, 4) << 4).view(torch.int8) - 32
    return {"codes": INT6.pack(codes), "scales": _half(blocks, 108), "subscales": factors}


def _iq4_xs(blocks: Tensor) -> Parts:
    tops, nibbles = blocks[:, 2:4].reshape(1, -1), blocks[:, 4:8].reshape(1, -1)
    factors = fields_of(nibbles, 4, 1) | fields_of(tops, 2, 1) << 4
    return _scaled(blocks) | {"subscales": factors.view(torch.int8) - 32}


_Q6_K = WeightFormat(INT6, 256, _F16, subgroup=16)
#: Each type's format, and what reads its parts. Unless that gives the codes too, `repack` does.
_TYPES: dict[Type, tuple[WeightFormat, Callable[[Tensor], Parts]]] = {
    Type.Q8_0: (WeightFormat(INT8, 32, _F16), _q8_0),
    Type.Q4_0: (WeightFormat(INT4, 32, _F16), _scaled),
    Type.Q4_1: (WeightFormat(UINT4, 32, _F16), _with_minimums),
    Type.Q5_0: (WeightFormat(INT5, 32, _F16), _scaled),
    Type.Q5_1: (WeightFormat(UINT5, 32, _F16), _with_minimums),
    Type.Q3_K: (_Q6_K, _q3_k),
    Type.Q4_K: (WeightFormat(UINT4, 256, _F16, subgroup=32), _q4_k),
    Type.Q5_K: (WeightFormat(UINT5, 256, _F16, subgroup=32), _q4_k),
    Type.Q6_K: (_Q6_K, _q6_k),
    Type.IQ4_NL: (WeightFormat(IQ4, 32, _F16), _scaled),
    Type.IQ4_XS: (WeightFormat(IQ4, 256, _F16, subgroup=32), _iq4_xs),
    Type.MXFP4: (WeightFormat(MXFP4, 32, torch.uint8), lambda blocks: {"scales": blocks[:, 0]}),
}


def format_of(type: Type) -> WeightFormat | None:
    """What `read_rows` gives. None is a tensor of floats."""
    return None if type in _FLOATS else _TYPES.get(type, _TYPES[_WIDER])[0]


def is_native(type: Type) -> bool:
    """Whether its format takes about the memory that the file does."""
    return type in _FLOATS or (type in _TYPES and type != Type.Q3_K)


def read_rows(type: Type, raw: Tensor) -> Weight:
    """raw: uint8 [rows, whole blocks]. A type that `gguf` cannot decode is NotImplementedError."""
    if type in _FLOATS:
        return raw.contiguous().view(_FLOATS[type])
    if type not in _TYPES:
        values = quants.dequantize(raw.numpy(), type)
        return read_rows(_WIDER, torch.from_numpy(quants.quantize(values, _WIDER)))
    (format, parts_of), (weights, nbytes) = _TYPES[type], GGML_QUANT_SIZES[type]
    parts = parts_of(blocks := raw.contiguous().view(-1, nbytes))
    if "codes" not in parts:
        parts["codes"] = blocks.new_empty(len(blocks), format.code_bytes(weights))
        _repacker(Type.Q4_0 if type == Type.IQ4_NL else type).bind(blocks, parts["codes"])()
    parts = {name: part.reshape(len(raw), -1) for name, part in parts.items()}
    weight = QuantizedWeight(format, len(blocks) // len(raw) * weights, **parts)
    for part in (weight.scales, weight.minimums):
        if part is not None and ((part == 0xFF) if type == Type.MXFP4 else ~part.isfinite()).any():
            raise ValueError("a scale is NaN or infinite")
    return weight


@cache
def _repacker(type: Type) -> RepackKernel:
    kernel: RepackKernel = best_on_cpu(spec := RepackSpec(type.name)).factory(spec, CPU)
    return kernel
