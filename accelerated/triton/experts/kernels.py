"""The kernels of an MoE layer. Each pair has its own row of scratch, so nothing is atomic."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..interpreter_safe import loop, narrow
from ..product.kernels import Inputs, Weights, place, product
from .groups import Groups, members

#: A program of `combine` holds this many of a token's choices and features at a time.
COMBINED_CHOICES, COMBINED_FEATURES = tl.constexpr(8), tl.constexpr(256)


class Activation(NamedTuple):
    limit: Any
    alpha: Any
    beta: Any
    cubic: Any


@triton.jit(do_not_specialize=["pairs", "experts", "features", "top_k"])
def gate_up(
    x: Inputs,
    w: Weights,
    groups: Groups,
    out: tl.tensor,
    out_stride: tl.tensor,
    pairs: tl.tensor,
    experts: tl.tensor,
    features: tl.tensor,
    top_k: tl.tensor,
    f: Activation | None,
    gates: tl.tensor | None,
    S: tl.constexpr,
) -> None:
    """The weight's rows are gate and up by turns; or, with no `f`, up alone for a squared ReLU.

    Given `gates`, fp32 in the shape of `out`, they are up alone too. Each token's row of `x` serves
    `top_k` pairs. Fills each row of `out` to its stride.
    """
    tile, first = place(features, S)
    expert, pair = members(groups, tile, pairs, experts, S.tokens)
    if expert >= 0:
        PARTS: tl.constexpr = 1 if f is None or gates is not None else 2
        WIDTH: tl.constexpr = S.features // PARTS
        rows = tl.where(pair >= 0, pair // top_k, -1)
        y = tl.trans(product(x, rows, w, expert, first, features, S))
        column, row = first // PARTS + tl.arange(0, WIDTH), pair.to(tl.int64)[:, None]
        column = tl.max_contiguous(tl.multiple_of(column, WIDTH), WIDTH)
        at, inside = row * out_stride + column, (row >= 0) & (column < out_stride)
        # Comparisons keep NaN, which minimum and maximum would drop.
        if f is None:
            y = tl.where(y < 0, 0.0, y * y)
        else:
            if gates is None:
                gate, up = tl.split(tl.reshape(y, [S.tokens, WIDTH, 2]))
            else:
                gate, up = tl.load(gates + at, inside), y
            gate = tl.where(gate > f.limit, f.limit, gate)
            up = tl.where(up > f.limit, f.limit, tl.where(up < -f.limit, -f.limit, up))
            bend = tl.where(f.cubic > 0, 1.0 + f.cubic * gate * gate, 1.0)
            y = gate * _sigmoid(f.alpha * gate * bend) * (up + f.beta)
        y = narrow(tl.where(PARTS * column < features, y, 0.0), out.dtype.element_ty)
        tl.store(out + at, y, inside)


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    return tl.where(x < 0, small, 1.0) / (1.0 + small)


@triton.jit(do_not_specialize=["pairs", "experts", "features", "top_k"])
def project(
    x: Inputs,
    w: Weights,
    groups: Groups,
    out: tl.tensor,
    out_stride: tl.tensor,
    pairs: tl.tensor,
    experts: tl.tensor,
    features: tl.tensor,
    top_k: tl.tensor,
    S: tl.constexpr,
) -> None:
    """A row of `x` serves `top_k` pairs. The fp32 rows of `out` may be filled to their stride."""
    tile, first = place(features, S)
    expert, pair = members(groups, tile, pairs, experts, S.tokens)
    if expert >= 0:
        y = product(x, tl.where(pair >= 0, pair // top_k, -1), w, expert, first, features, S)
        feature, row = first + tl.arange(0, S.features)[:, None], pair.to(tl.int64)
        tl.store(out + row * out_stride + feature, y, (row >= 0) & (feature < out_stride))


@triton.jit(do_not_specialize=["experts", "top_k"])
def combine(
    y: tl.tensor,
    y_stride: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    features: tl.tensor,
    experts: tl.tensor,
    top_k: tl.tensor,
) -> None:
    """Adds up each token's weighted pairs, in an order that only `top_k` decides."""
    token = tl.program_id(0).to(tl.int64)
    feature = tl.program_id(1) * COMBINED_FEATURES + tl.arange(0, COMBINED_FEATURES)
    total = tl.full([COMBINED_CHOICES, COMBINED_FEATURES], 0, tl.float32)
    for step in loop(0, (top_k + COMBINED_CHOICES - 1) // COMBINED_CHOICES):
        choice = step * COMBINED_CHOICES + tl.arange(0, COMBINED_CHOICES)[:, None]
        pair, inside = token * top_k + choice, choice < top_k
        # No load waits for another. Those of a pair with no expert may hold anything.
        expert = tl.load(ids + pair, inside, other=-1)
        term = tl.load(y + pair * y_stride + feature, inside & (feature < y_stride))
        term *= tl.load(weights + pair, inside)
        term = tl.where((expert >= 0) & (expert < experts), term, float("nan"))
        total += tl.where(expert == -1, 0.0, term)
    result = narrow(tl.sum(total, 0), out.dtype.element_ty)
    tl.store(out + token * out_stride + feature, result, feature < features)
