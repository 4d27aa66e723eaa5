"""The kernels of a linear layer. The MoE layer shares `to_int8` and `unpack`."""

import triton
import triton.language as tl

from ....reference.formats import weight_formats
from ..interpreter_safe import load_fp32, narrow, widen
from ..product.kernels import (
    Inputs,
    Weights,
    decoded,
    groups_of,
    place,
    product,
    widened,
    with_gain,
)

#: Of a program of `to_int8` or `unpack`.
BLOCKS = tl.constexpr(16)
_NEGLIGIBLE = tl.constexpr(weight_formats.NEGLIGIBLE)
#: Adding it rounds to an integer, with ties to even, which is then the sum's low byte.
_ROUNDER = tl.constexpr(1.5 * 2**23)


@triton.jit(do_not_specialize=["tokens"])
def linear(
    x: Inputs,
    w: Weights,
    out: tl.tensor,
    out_stride: tl.tensor,
    tokens: tl.tensor,
    features: tl.tensor,
    scale: tl.tensor,
    S: tl.constexpr,
) -> None:
    """The grid's second axis is over heads. `x` has a row for each head of each token."""
    tile, first = place(features, S)
    head, heads = tl.program_id(1), tl.num_programs(1)
    token = tile * S.tokens + tl.arange(0, S.tokens)
    feature = first + tl.arange(0, S.features)[:, None]
    rows = tl.where(token < tokens, token * heads + head, -1)
    y = product(x, rows, w, head, first, features, S) * scale
    at = token.to(tl.int64) * out_stride + head * features + feature
    inside = (token < tokens) & (feature < features)
    tl.store(out + at, narrow(y, out.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["count"])
def to_int8(
    x: Inputs, quantized: Inputs, depth: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """Quantizes the `count` blocks of all rows, as `WeightFormat.activations` does.

    It must be compiled without fused multiply-adds, or it would round differently.
    """
    index = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
    blocks = (depth + BLOCK - 1) // BLOCK
    row, at = index // blocks, index % blocks * BLOCK + tl.arange(0, BLOCK)
    inside = (index < count) & (at < depth)
    values = load_fp32(x.data + row * x.stride + at, inside, 0.0)
    # As integers, NaN is larger than any number.
    bits = tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1)[:, None]
    largest, top = bits.to(tl.float32, bitcast=True), tl.full([BLOCKS, 1], 127, tl.float32)
    factor = tl.where(largest < _NEGLIGIBLE, 0.0, tl.div_rn(top, largest))
    step = tl.where(largest < _NEGLIGIBLE, 0.0, tl.div_rn(largest, top))
    codes = (values * factor + _ROUNDER).to(tl.int32, bitcast=True).to(tl.int8)
    codes = codes.to(quantized.data.dtype.element_ty)
    tl.store(quantized.data + row * quantized.stride + at, codes, inside)
    step = tl.where(largest < float("inf"), step, float("nan"))
    tl.store(quantized.scales + index, step, index < count)


@triton.jit(do_not_specialize=["matrices", "features", "width"])
def unpack(
    w: Weights,
    ids: tl.tensor,
    out: tl.tensor,
    matrices: tl.tensor,
    features: tl.tensor,
    width: tl.tensor,
    S: tl.constexpr,
) -> None:
    """The rows `ids`, counted through all the matrices. A row that does not exist is NaN."""
    parts = (width + BLOCKS * S.block - 1) // (BLOCKS * S.block)
    index = (tl.program_id(0) // parts).to(tl.int64)
    block = tl.program_id(0) % parts * BLOCKS + tl.arange(0, BLOCKS)[:, None]
    row = tl.load(ids + index).to(tl.int64)
    exists = (row >= 0) & (row // features < matrices)
    row = tl.where(exists, row, 0)
    matrix, feature = row // features, row % features
    scales, later, offsets = widened(groups_of(w, matrix, feature, features, block, S), S)
    if S.subscales == 2:
        scales = tl.where(tl.arange(0, S.block) < S.block // 2, scales, later)
    weights = widen(decoded(w, matrix, feature, features, block, tl.float16, S))
    if S.zero_points:
        weights -= offsets
    if S.integer:
        weights += 0.0  # an integer has only one zero
    values = with_gain(weights, tl.float16, S) * scales
    if S.minimums:
        values += offsets
    values = tl.where(exists, values, float("nan"))
    at = block * S.block + tl.arange(0, S.block)
    tl.store(out + index * width + at, narrow(values, out.dtype.element_ty), at < width)
