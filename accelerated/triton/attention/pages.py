"""Products with a tile of packed keys or values, as `reference.kv_layout` lays them out.

Tensor cores take 16-bit operands, and only the softmax weights may be rounded to fit. So codes
become 16-bit floats exactly, their parameters multiply the other side of the product, and what is
wider than 16 bits goes in as the sum of a high and a low part.

`heads` points, for each token of the tile, to this KV head's part of its page; `slots` is its place
in that page.
"""

import triton
import triton.language as tl

from ..interpreter_safe import dot, narrow, widen
from . import shape

PLAIN = tl.constexpr(shape.PLAIN)
E4M3 = tl.constexpr(shape.E4M3)
UNIFORM = tl.constexpr(shape.UNIFORM)
ROTATED = tl.constexpr(shape.ROTATED)

#: E4M3 is read as fp16, whose exponent bias is 8 more. The launcher folds this into the scales.
E4M3_GAIN = 2.0**8
_BOTH_SIGNS = tl.constexpr(0x80008000 - 2**32)


@triton.jit
def split_query(query: tl.tensor, S: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """[rows, width] as (high + low) * gain. Only rotated queries need their low part."""
    if S.key_kind == PLAIN:
        high, low, gain = query, query, tl.full([S.rows], 1, tl.float32)
    else:
        # A power of two brings each row's largest element to [2**14, 2**15), inside fp16's range.
        wide = widen(query)
        exponent = tl.max(tl.abs(wide).to(tl.int32, bitcast=True), 1) >> 23
        exponent = tl.minimum(tl.maximum(exponent - 14, 1), 240)
        gain = (exponent << 23).to(tl.float32, bitcast=True)
        wide *= ((254 - exponent) << 23).to(tl.float32, bitcast=True)[:, None]
        high = wide.to(tl.float16)
        low = (wide - high.to(tl.float32)).to(tl.float16)
    return high, low, gain


@triton.jit
def times_keys(
    high: tl.tensor,
    low: tl.tensor,
    heads: tl.tensor,
    slots: tl.tensor,
    mapped: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    """The split query times the keys, [rows, tile].

    `mapped` is the same for a whole page, or loads could not span tokens. So a column may come
    from a slot that holds anything.
    """
    product = tl.full([S.rows, S.tile], 0, tl.float32)
    if S.key_kind == ROTATED or S.key_kind == UNIFORM:
        parameters = heads + S.key_parameters_at
        factors = _parameters(parameters, slots, mapped, S)[None, :]
        starts = heads + slots * S.key_unit
        codes = _codes(starts, mapped, S.key_unit, S.block_size, S.key_bytes, S.key_bits, S)
        if S.key_kind == ROTATED:
            key_high, key_low = _centroids(tl.trans(codes), S)
            product = dot(low, key_high, dot(high, key_low, product))
            product = dot(high, key_high, product) * factors
        else:
            lows = _parameters(parameters, slots + S.block_size, mapped, S)[None, :]
            product = dot(high, _as_floats(tl.trans(codes)).to(tl.float16), product) * factors
            product += tl.sum(high.to(tl.float32), 1)[:, None] * lows
    else:
        keys = key_rows(heads, slots, mapped, high.dtype, 0, S.head_dim, S.width, S)
        product = dot(high, keys, product)
    return product


@triton.jit
def key_rows(
    heads: tl.tensor,
    slots: tl.tensor,
    mask: tl.tensor,
    dtype: tl.constexpr,
    FIRST: tl.constexpr,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    S: tl.constexpr,
) -> tl.tensor:
    """[WIDTH, tile]: `COUNT` of each key's elements, from `FIRST` on, and then zeros."""
    dims = tl.arange(0, WIDTH)[:, None]
    at, inside = (FIRST + dims) * S.block_size + slots[None, :], mask[None, :] & (dims < COUNT)
    return _elements(heads[None, :], at, inside, dtype, S.key_kind, S)


@triton.jit
def add_values(
    sums: tl.tensor,
    weights: tl.tensor,
    heads: tl.tensor,
    slots: tl.tensor,
    seen: tl.tensor,
    dtype: tl.constexpr,
    S: tl.constexpr,
) -> tl.tensor:
    """sums + weights @ values. Only `seen` tokens are read: a weight of 0 would not hide a NaN."""
    if S.value_kind == UNIFORM:
        parameters = heads + S.value_parameters_at
        steps = weights * _parameters(parameters, slots, seen, S)[None, :]
        lows = weights * _parameters(parameters, slots + S.block_size, seen, S)[None, :]
        starts = heads + S.values_at + slots * S.value_bytes
        codes = _codes(starts, seen, 1, 1, S.value_bytes, S.value_bits, S)
        codes = narrow(_as_floats(codes), tl.bfloat16)
        high = narrow(steps, tl.bfloat16)
        low = narrow(steps - widen(high), tl.bfloat16)
        sums = dot(high, codes, dot(low, codes, sums + tl.sum(lows, 1)[:, None]))
    elif S.rope_dim > 0:
        values = tl.trans(key_rows(heads, slots, seen, dtype, 0, S.head_dim, S.width, S))
        sums = dot(narrow(weights, values.dtype), values, sums)
    else:
        dims = tl.arange(0, S.width)[None, :]
        at, mask = slots[:, None] * S.head_dim + dims, seen[:, None] & (dims < S.head_dim)
        values = _elements(heads[:, None] + S.values_at, at, mask, dtype, S.value_kind, S)
        sums = dot(narrow(weights, values.dtype), values, sums)
    return sums


@triton.jit
def _elements(
    start: tl.tensor,
    at: tl.tensor,
    mask: tl.tensor,
    dtype: tl.constexpr,
    KIND: tl.constexpr,
    S: tl.constexpr,
) -> tl.tensor:
    """Plain elements as `dtype`, and fp8 ones as fp16, with no fp8 instruction: sm_80 has none."""
    if KIND == PLAIN:
        elements = _load16(start, at, mask, dtype, S)
    else:
        code = tl.load(start + at, mask=mask, other=0).to(tl.int8, bitcast=True).to(tl.int16)
        if KIND == E4M3:
            # Shifting leaves a copy of the sign in the top exponent bit, which must be 0 for a
            # number and 1 for NaN. NaN is the one code whose increment carries into that bit.
            bits = code << 7
            bits ^= (bits + 0x80) & 0x4000
        else:
            bits = code << 8
        elements = bits.to(tl.float16, bitcast=True)
    return elements


@triton.jit
def _parameters(start: tl.tensor, at: tl.tensor, mask: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return widen(_load16(start, at, mask, tl.bfloat16, S))


@triton.jit
def _load16(
    start: tl.tensor, at: tl.tensor, mask: tl.tensor, dtype: tl.constexpr, S: tl.constexpr
) -> tl.tensor:
    """The 16-bit elements `at` past the byte `start`, and 0 where `mask` is false."""
    if S.aligned:
        elements = tl.load(start.to(tl.pointer_type(dtype)) + at, mask=mask, other=0.0)
    else:
        first = tl.load(start + 2 * at, mask=mask, other=0).to(tl.uint16)
        second = tl.load(start + 2 * at + 1, mask=mask, other=0).to(tl.uint16)
        elements = (first | second << 8).to(dtype, bitcast=True)
    return elements


@triton.jit
def _codes(
    starts: tl.tensor,
    mask: tl.tensor,
    UNIT: tl.constexpr,
    STRIDE: tl.constexpr,
    CODE_BYTES: tl.constexpr,
    BITS: tl.constexpr,
    S: tl.constexpr,
) -> tl.tensor:
    """[tile, width] codes of 3, 4 or 8 bits, from runs of `UNIT` bytes that are `STRIDE` apart."""
    # A word is the fewest bytes that hold whole codes. It is halved until it is one code.
    BYTES: tl.constexpr = 3 if BITS == 3 else 1
    HALVINGS: tl.constexpr = 3 if BITS == 3 else 8 // BITS - 1
    first = tl.arange(0, S.width >> HALVINGS)[None, :] * BYTES
    words = 0
    for i in tl.static_range(BYTES):
        inside = mask[:, None] & (first + i < CODE_BYTES)
        at = (first + i) // UNIT * (UNIT * STRIDE) + (first + i) % UNIT
        byte = tl.load(starts[:, None] + at, mask=inside, other=0)
        words |= byte.to(tl.int32) << 8 * i
    for i in tl.static_range(1, HALVINGS + 1):
        words = tl.interleave(words & (1 << (8 * BYTES >> i)) - 1, words >> (8 * BYTES >> i))
    return words


@triton.jit
def _as_floats(codes: tl.tensor) -> tl.tensor:
    """A code is the mantissa of 2**23 + code: cheaper than the conversion instruction."""
    return (codes | 0x4B000000).to(tl.float32, bitcast=True) - 2.0**23


@triton.jit
def _centroids(codes: tl.tensor, S: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Their high and low parts, in fp16. Selects keep them in registers, as a table would not."""
    HALF: tl.constexpr = 1 << S.key_bits - 1
    negative = (codes & HALF) == 0
    both = _level(tl.where(negative, ~codes, codes), 0, HALF, S)
    both ^= tl.where(negative, _BOTH_SIGNS, 0)
    high, low = (both >> 16).to(tl.int16), both.to(tl.int16)
    return high.to(tl.float16, bitcast=True), low.to(tl.float16, bitcast=True)


@triton.jit
def _level(
    index: tl.tensor, FIRST: tl.constexpr, COUNT: tl.constexpr, S: tl.constexpr
) -> tl.tensor:
    """S.levels[FIRST + index % COUNT]"""
    upper = (index & COUNT // 2) != 0
    if COUNT == 2:
        level = tl.where(upper, S.levels[FIRST + 1], S.levels[FIRST])
    else:
        below = _level(index, FIRST, COUNT // 2, S)
        level = tl.where(upper, _level(index, FIRST + COUNT // 2, COUNT // 2, S), below)
    return level
