"""Turns 32-bit words of codes into tensor-core operands, exactly, and two in an instruction.

A tensor core's thread holds 4 neighbours out of every 16 weights, in the halves of two registers.
So four words hold a run of weights, and weight 16a + 4t + 2b + h of it is in half h of word t, at
place 2a + b from the top. No fp8 instruction is used, as sm_80 has none. No code is NaN.

Triton keeps all this in registers only while it is made of loads and constants: an `arange` would
send the result through shared memory.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..interpreter_safe import times

_BOTH_HALVES = tl.constexpr(0x10001)
#: 1024 in fp16, whose last place is 1.
_UNITS, _UNITS_BITS = tl.constexpr(1024), tl.constexpr(0x6400)


def to_words(codes: Tensor, bits: int) -> Tensor:
    """uint8 [rows, whole runs], a code of 4 or 8 bits in each, as int32 words."""
    runs = codes.unflatten(1, (-1, 8 // bits, 4, 2, 2))
    codes = torch.einsum("nratbh->nrthab", runs).flip(4, 5).flatten(1)
    return (codes if bits == 8 else codes[:, 0::2] | codes[:, 1::2] << 4).view(torch.int32)


def squeezed(words: Tensor, bits: int) -> Tensor:
    """Words whose nibbles have only 2 bits, as int16; or only 1, as int8."""
    halves = words | words >> 14
    return halves.to(torch.int16) if bits == 2 else (halves | halves >> 7 & 0xAA).to(torch.int8)


@triton.jit
def spread(high: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """The inverse of `squeezed`."""
    halves = high.to(tl.int32)
    if BITS == 1:
        halves = halves & 0x55 | (halves & 0xAA) << 7
    return halves & 0x3333 | (halves & 0xCCCC) << 14


@triton.jit
def floats(
    words: tl.tensor, BITS: tl.constexpr, EXPONENT: tl.constexpr, dtype: tl.constexpr
) -> tl.tensor:
    """Codes with a sign and EXPONENT bits of exponent. They want `gain`."""
    SHIFT: tl.constexpr = (8 if dtype == tl.bfloat16 else 5) - EXPONENT
    bits = _in_order(words, BITS, SHIFT)
    if dtype == tl.bfloat16:  # left so small, their products would underflow
        values = times(bits.to(dtype, bitcast=True), 2.0 ** (128 - 2 ** (EXPONENT - 1)))
    else:
        values = bits.to(tl.float16, bitcast=True).to(dtype)
    return values


@triton.jit
def gain(x: tl.tensor, EXPONENT: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """Makes up for reading a code with fp16's exponent bias."""
    if dtype != tl.bfloat16:
        x *= 2.0 ** (16 - 2 ** (EXPONENT - 1))
    return x


@triton.jit
def nibbles(words: tl.tensor, ZERO: tl.constexpr) -> tl.tensor:
    """Unsigned 4-bit codes less ZERO, in fp16."""
    return _in_order(words, 4, 0).to(tl.float16, bitcast=True) - (_UNITS + ZERO)


@triton.jit
def looked_up(words: tl.tensor, TABLE: tl.constexpr, ZERO: tl.constexpr) -> tl.tensor:
    """The byte of TABLE's four words that each 4-bit code names, less ZERO, in fp16."""
    codes = _in_order(words, 4, 0).to(tl.int32)
    odd = codes & 4 != 0
    lower, upper = tl.where(odd, TABLE[1], TABLE[0]), tl.where(odd, TABLE[3], TABLE[2])
    byte = tl.where(codes & 8 != 0, upper, lower) >> (codes & 3) * 8 & 0xFF
    return (byte | _UNITS_BITS).to(tl.uint16).to(tl.float16, bitcast=True) - (_UNITS + ZERO)


@triton.jit
def _in_order(words: tl.tensor, BITS: tl.constexpr, SHIFT: tl.constexpr) -> tl.tensor:
    """Each code's 16 bits. 4-bit codes come one run at a time."""
    bits = _four(words, 0, BITS, SHIFT)
    if BITS == 4:
        both = tl.join(bits, _four(words, 2, BITS, SHIFT))
        if len(words.shape) == 2:
            bits = tl.reshape(tl.permute(both, 0, 2, 1), words.shape[0], 32)
        else:
            bits = tl.reshape(tl.permute(both, 0, 1, 3, 2), words.shape[0], words.shape[1], 32)
    return bits


@triton.jit
def _four(
    words: tl.tensor, PLACE: tl.constexpr, BITS: tl.constexpr, SHIFT: tl.constexpr
) -> tl.tensor:
    first, second = _two(words, PLACE, BITS, SHIFT), _two(words, PLACE + 1, BITS, SHIFT)
    low = tl.interleave(first.to(tl.uint16), second.to(tl.uint16))
    return tl.interleave(
        low, tl.interleave((first >> 16).to(tl.uint16), (second >> 16).to(tl.uint16))
    )


@triton.jit
def _two(
    words: tl.tensor, PLACE: tl.constexpr, BITS: tl.constexpr, SHIFT: tl.constexpr
) -> tl.tensor:
    """A float's exponent gains SHIFT leading zeros. With none, the code is added to `_UNITS`."""
    words = words.to(tl.uint32, bitcast=True)
    if SHIFT == 0:
        pair = words >> 16 - BITS * (PLACE + 1) & (2**BITS - 1) * _BOTH_HALVES
        pair |= _UNITS_BITS * _BOTH_HALVES
    else:
        MAGNITUDE: tl.constexpr = (0x8000 - (0x10000 >> BITS)) >> SHIFT
        top = words << BITS * PLACE
        pair = top & 0x8000 * _BOTH_HALVES | top >> SHIFT & MAGNITUDE * _BOTH_HALVES
    return pair
