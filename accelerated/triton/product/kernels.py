"""The one matrix product behind `linear` and `experts`.

Codes become tensor-core operands exactly: int8 stays int8, fp8 takes the activations' dtype, and
the others and their activations' integers are fp16. Scales multiply each block's sums in fp32.
The weight is the left operand: that side may come from registers, where it is decoded, and the
right side may be only 8 tokens wide.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..interpreter_safe import dot, loop, widen
from . import shape
from .codes import floats, gain, looked_up, nibbles, spread

PLAIN = tl.constexpr(shape.PLAIN)
E4M3 = tl.constexpr(shape.E4M3)
E2M1 = tl.constexpr(shape.E2M1)
SIGNED8 = tl.constexpr(shape.SIGNED8)
UNSIGNED = tl.constexpr(shape.UNSIGNED)
TABLED = tl.constexpr(shape.TABLED)
#: Programs take this many tiles of tokens through each tile of weights, while it is in cache.
_TILES_TOGETHER = tl.constexpr(8)


class Weights(NamedTuple):
    """Matrices of one shape. A part that their format lacks is None."""

    #: [matrices, blocks, features, S.stored], so that any tile is read in long runs.
    codes: Any
    #: In the same shape, each word's codes' bits beyond their nibbles.
    high: Any
    #: [matrices, features, groups], both. The offsets are zero points or minimums.
    scales: Any
    offsets: Any
    #: [matrices, features, blocks], both. The second are subminimums, or a second half's subscales.
    subscales: Any
    seconds: Any
    #: fp32 [matrices, features].
    bias: Any
    #: The input features, rounded up to the alignment.
    depth: Any


class Inputs(NamedTuple):
    """Aligned rows of activations, with zeros from their end up to the weights' `depth`."""

    data: Any
    stride: Any
    #: fp32 [rows, blocks] if `data` is quantized, and otherwise None.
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
    # Triton fetches only a dot's operands ahead of time, so this does the same for the scales.
    following = _factors(x, rows, w, matrix, feature, features, lane, S)
    for step in loop(0, (blocks + S.lanes - 1) // S.lanes):
        block = step * S.lanes + lane
        stored, steps = following
        following = _factors(x, rows, w, matrix, feature, features, block + S.lanes, S)
        at = block * S.block + tl.arange(0, S.block)[:, None]
        inputs = tl.load(x.data + rows * x.stride + at, (rows >= 0) & (at < w.depth), other=0.0)
        weights = decoded(w, matrix, feature, features, block, inputs.dtype, S)
        if S.kind == PLAIN:
            sums = dot(weights, inputs, sums)
        else:
            first_scales, second_scales, offsets = widened(stored, S)
            if S.subscales == 2:
                early = at % S.block < S.block // 2
                term = _exact(weights, tl.where(early, inputs, 0), sums, S) * first_scales
                term += _exact(weights, tl.where(early, 0, inputs), sums, S) * second_scales
            else:
                term = _exact(weights, inputs, sums, S)
                if S.zero_points or S.minimums:  # apart, so that decoding stays in registers
                    # Unlike a constant, these ones share the layout of `inputs`.
                    total = _exact(weights * 0 + 1, inputs, sums, S) * offsets
                    if S.zero_points:
                        term -= total
                term *= first_scales
                if S.minimums:
                    term += total
            sums += term * steps if S.integer else term
    if S.lanes > 1:
        sums = tl.sum(sums, 0)
    sums = with_gain(sums, x.data.dtype.element_ty, S)
    return sums + tl.load(w.bias + matrix * features + feature)


@triton.jit
def _exact(weights: tl.tensor, inputs: tl.tensor, like: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """A block's sums in fp32, which holds those of integers exactly."""
    if S.kind == SIGNED8:
        term = tl.dot(weights, inputs, out_dtype=tl.int32).to(tl.float32)
    else:
        term = dot(weights, inputs, tl.full(like.shape, 0, tl.float32))
    return term


@triton.jit
def _factors(
    x: Inputs,
    rows: tl.tensor,
    w: Weights,
    matrix: tl.tensor,
    feature: tl.tensor,
    features: tl.tensor,
    block: tl.tensor,
    S: tl.constexpr,
) -> tuple[tl.tuple, tl.tensor]:
    """What `groups_of` gives, and the scales of the activations."""
    stored = groups_of(w, matrix, feature, features, block, S)
    steps = tl.cast(1, tl.float32)
    if S.integer:
        blocks = (w.depth + S.block - 1) // S.block
        steps = tl.load(x.scales + rows * blocks + block, (rows >= 0) & (block < blocks), 0.0)
    return stored, steps


@triton.jit
def groups_of(
    w: Weights,
    matrix: tl.tensor,
    feature: tl.tensor,
    features: tl.tensor,
    block: tl.tensor,
    S: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The blocks' factors as `Weights` stores them. Blocks past the end of a row have its last."""
    one = tl.cast(1, tl.float32)
    scales, offsets, subscales, seconds = one, one, one, one
    if S.kind != PLAIN:
        row, blocks = matrix * features + feature, (w.depth + S.block - 1) // S.block
        group, own = row, tl.minimum(block, blocks - 1)
        if S.group > 0:
            group = row * ((blocks + S.group - 1) // S.group) + own // S.group
        scales = tl.load(w.scales + group)
        if S.zero_points or S.minimums:
            offsets = tl.load(w.offsets + group)
        if S.subscales > 0:
            subscales = tl.load(w.subscales + row * blocks + own)
            if S.subscales == 2 or S.minimums:
                seconds = tl.load(w.seconds + row * blocks + own)
    return scales, offsets, subscales, seconds


@triton.jit
def widened(stored: tl.tuple, S: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """In fp32: the scales of a block's halves, and its minimums or its decoded zero points."""
    scales, offsets, subscales, seconds = stored
    if S.kind == E2M1:
        scales = (scales.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    first, second, offsets = widen(scales), widen(scales), widen(offsets)
    if S.zero_points:
        offsets -= S.zero
    if S.subscales > 0:
        first *= subscales.to(tl.float32)
        if S.subscales == 2:
            second *= seconds.to(tl.float32)
        if S.minimums:
            offsets *= seconds.to(tl.float32)
    return first, second, offsets


@triton.jit
def decoded(
    w: Weights,
    matrix: tl.tensor,
    feature: tl.tensor,
    features: tl.tensor,
    block: tl.tensor,
    dtype: tl.constexpr,
    S: tl.constexpr,
) -> tl.tensor:
    """Blocks of weights, [..., S.block], that want what `widened` gives and `with_gain`.

    `matrix` is int64, and `feature` and `block` have a last dimension of 1. Blocks past the end of
    a row are finite.
    """
    blocks = (w.depth + S.block - 1) // S.block
    start = ((matrix * blocks + block) * features + feature) * S.stored
    weights = tl.load(w.codes + start + tl.arange(0, S.stored), block < blocks, other=0.0)
    if S.kind == E4M3:
        weights = floats(weights, 8, 4, dtype)
    elif S.kind == E2M1:
        weights = floats(weights, 4, 2, dtype)
    elif S.kind == TABLED:
        weights = looked_up(weights, S.table, S.zero)
    elif S.kind == UNSIGNED:
        weights = nibbles(weights, S.zero)
        if S.high_bits > 0:
            high = tl.load(w.high + start + tl.arange(0, S.stored), block < blocks, other=0)
            weights += nibbles(spread(high, S.high_bits), 0) * 16
    return weights


@triton.jit
def with_gain(x: tl.tensor, dtype: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """For what was made of weights that were decoded for `dtype`."""
    if S.kind == E4M3:
        x = gain(x, 4, dtype)
    elif S.kind == E2M1:
        x = gain(x, 2, dtype)
    return x
