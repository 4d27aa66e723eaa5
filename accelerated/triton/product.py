"""The one matrix product behind `linear` and `experts`, and the decoders of its weights.

Codes become tensor-core operands exactly: int8 for the integer formats, and otherwise the
activations' dtype. Scales multiply each block's sums in fp32. The weight is the left operand: that
side may come from registers, where it is decoded, and the right side may be only 8 tokens wide.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...reference.weight_codes import INT4
from . import product_shape
from .interpreter_safe import dot, loop, narrow, widen

PLAIN = tl.constexpr(product_shape.PLAIN)
E4M3 = tl.constexpr(product_shape.E4M3)
E2M1 = tl.constexpr(product_shape.E2M1)
SIGNED8 = tl.constexpr(product_shape.SIGNED8)
UNSIGNED4 = tl.constexpr(product_shape.UNSIGNED4)
_INT4_ZERO = tl.constexpr(INT4.zero)
#: Programs take this many tiles of tokens through each tile of weights, while it is in cache.
_TILES_TOGETHER = tl.constexpr(8)


class Weights(NamedTuple):
    """Matrices of one shape. A format that has no scales or zero points has None."""

    #: [matrices, blocks, features, S.stored], so that any tile is read in long runs.
    codes: Any
    #: [matrices, features, groups], both.
    scales: Any
    zeros: Any
    #: fp32 [matrices, features].
    bias: Any
    #: The input features, rounded up to the alignment.
    depth: Any


class Inputs(NamedTuple):
    """Aligned rows of activations, with zeros from their end up to the weights' `depth`."""

    data: Any
    stride: Any
    #: fp32 [rows, blocks] if `data` is int8, and otherwise None.
    scales: Any


@triton.jit
def place(features: tl.tensor, S: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The index of this program's tile of tokens, and its first feature."""
    across = (features + S.features - 1) // S.features
    band, within = tl.program_id(0) // (_TILES_TOGETHER * across), tl.program_id(0)
    within -= band * _TILES_TOGETHER * across
    height = tl.minimum(tl.num_programs(0) // across - band * _TILES_TOGETHER, _TILES_TOGETHER)
    return band * _TILES_TOGETHER + within % height, within // height * S.features


@triton.jit
def product(
    x: Inputs,
    rows: tl.tensor,
    w: Weights,
    matrix: tl.tensor,
    first: tl.tensor,
    features: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    """W xᵀ + bias in fp32, [S.features, S.tokens], from the weight's row `first` on.

    A row of x that is -1 is not read. Features past the last one repeat it.
    """
    feature = tl.minimum(first + tl.arange(0, S.features), features - 1)[:, None]
    matrix, rows = tl.cast(matrix, tl.int64), rows.to(tl.int64)[None, :]
    blocks = (w.depth + S.block - 1) // S.block
    if S.lanes == 1:
        lane = tl.full([1, 1], 0, tl.int32)
        sums = tl.full([S.features, S.tokens], 0, tl.float32)
    else:
        lane = tl.arange(0, S.lanes)[:, None, None]
        sums = tl.full([S.lanes, S.features, S.tokens], 0, tl.float32)
    for step in loop(0, (blocks + S.lanes - 1) // S.lanes):
        block = step * S.lanes + lane
        at = block * S.block + tl.arange(0, S.block)[:, None]
        inputs = tl.load(x.data + rows * x.stride + at, (rows >= 0) & (at < w.depth), other=0.0)
        weights, scales = decoded(w, matrix, feature, features, block, inputs.dtype, S)
        if S.kind == PLAIN:
            sums = dot(weights, inputs, sums)
        elif S.integer:
            steps = tl.load(x.scales + rows * blocks + block, (rows >= 0) & (block < blocks), 0.0)
            sums += tl.dot(weights, inputs, out_dtype=tl.int32).to(tl.float32) * scales * steps
        else:
            sums += dot(weights, inputs, tl.full(sums.shape, 0, tl.float32)) * scales
    if S.lanes > 1:
        sums = tl.sum(sums, 0)
    return with_gain(sums, S) + tl.load(w.bias + matrix * features + feature)


@triton.jit
def decoded(
    w: Weights,
    matrix: tl.tensor,
    feature: tl.tensor,
    features: tl.tensor,
    block: tl.tensor,
    dtype: tl.constexpr,
    S: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Blocks of weights, [..., S.block], and their fp32 scales; both want `with_gain`.

    `matrix` is int64, and `feature` and `block` have a last dimension of 1. Blocks past the end of
    a row are finite.
    """
    blocks = (w.depth + S.block - 1) // S.block
    start = ((matrix * blocks + block) * features + feature) * S.stored
    codes = tl.load(w.codes + start + tl.arange(0, S.stored), block < blocks, other=0.0)
    if S.kind == PLAIN:
        weights, scales = codes, 1.0
    else:
        group = matrix * features + feature
        if S.group > 0:
            groups = (blocks + S.group - 1) // S.group
            group = group * groups + tl.minimum(block, blocks - 1) // S.group
        scales = tl.load(w.scales + group)
        if S.kind == E2M1:
            scales = (scales.to(tl.int32) << 23).to(tl.float32, bitcast=True)
            weights = tl.interleave(_floats(codes << 4, 3, dtype), _floats(codes & 0xF0, 3, dtype))
        elif S.kind == E4M3:
            weights = _floats(codes, 1, dtype)
        elif S.kind == UNSIGNED4:
            zeros = tl.load(w.zeros + group) if S.zero_points else tl.cast(_INT4_ZERO, tl.uint8)
            weights = (tl.interleave(codes & 15, codes >> 4) - zeros).to(tl.int8)
        else:
            weights = codes.to(tl.int8, bitcast=True)
        scales = widen(scales)
    return weights, scales


@triton.jit
def _floats(codes: tl.tensor, SHIFT: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """Reads the float at the top of each byte as fp16, whose exponent has SHIFT more bits.

    That takes no fp8 instruction, which sm_80 lacks, and keeps subnormals. No code is NaN.
    """
    bits = codes.to(tl.int8, bitcast=True).to(tl.int16) << 8 - SHIFT
    # The shift leaves copies of the sign in the exponent's extra bits.
    values = (bits & (0x7FFF >> SHIFT) - 0x8000).to(tl.float16, bitcast=True)
    if dtype != tl.float16:
        values = narrow(values.to(tl.float32), dtype)
    return values


@triton.jit
def with_gain(x: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Makes up for the larger exponent bias of fp16."""
    if S.kind == E4M3:
        x *= 2.0**8
    elif S.kind == E2M1:
        x *= 2.0**14
    return x
