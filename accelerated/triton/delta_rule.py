"""The gated delta rule, in one launch that can be captured in a graph.

A program takes one head of one sequence through its tokens in order, with the state in registers.

It cannot raise for a bad index. A load from outside the states gives NaN, a save there is skipped,
and tokens that `query_lens` does not reach are left alone.
"""

from collections.abc import Callable
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton import next_power_of_2

from ...reference.ops.delta_rule import UNIT_EPS, DeltaRuleSpec
from ..tensors import check_delta_rule
from .bindable import Bindable
from .interpreter_safe import load_fp32, loop, nan_unless, narrow, widen
from .runs import run_of

_UNIT_EPS = tl.constexpr(UNIT_EPS)
#: Of a state: 64 for each thread.
_WARP_ELEMENTS = 2048
_SOFTPLUS_TERMS = tl.constexpr(8)


class Tensors(NamedTuple):
    """Each of the first eight is a pointer and the stride of its rows."""

    query: tl.tuple
    key: tl.tuple
    value: tl.tuple
    a: tl.tuple
    b: tl.tuple
    z: tl.tuple
    out: tl.tuple
    states: tl.tuple
    a_log: tl.tensor
    dt_bias: tl.tensor
    weight: tl.tensor
    loads: tl.tensor
    saves: tl.tensor
    query_lens: tl.tensor


class DeltaRule(Bindable):
    spec: DeltaRuleSpec

    def bind(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        a: Tensor,
        b: Tensor,
        z: Tensor,
        a_log: Tensor,
        dt_bias: Tensor,
        weight: Tensor,
        states: Tensor,
        loads: Tensor,
        saves: Tensor,
        query_lens: Tensor,
        out: Tensor,
    ) -> Callable[[], None]:
        spec, weights, indices = self.spec, (a_log, dt_bias, weight), (loads, saves, query_lens)
        by_token = {"query": query, "key": key, "value": value, "a": a, "b": b, "z": z, "out": out}
        check_delta_rule(spec, by_token, *weights, states, *indices, self._device)
        pairs = [(tensor, tensor.stride(0)) for tensor in (*by_token.values(), states)]
        rows, columns = next_power_of_2(spec.key_dim), next_power_of_2(spec.value_dim)
        return self._launch(
            delta_rule,
            len(loads) * spec.value_heads if len(query) else 0,
            Tensors._make([*pairs, *weights, *indices]),
            *(loads.stride(0), len(query), len(states), spec.eps),
            *(spec.key_heads, spec.value_heads, spec.key_dim, spec.value_dim, rows, columns),
            warps=max(1, rows * columns // _WARP_ELEMENTS),
        )


@triton.jit(do_not_specialize=("load_stride", "tokens", "slots"))
def delta_rule(
    t: Tensors,
    load_stride: tl.tensor,
    tokens: tl.tensor,
    slots: tl.tensor,
    eps: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    seq, head = (tl.program_id(0) // HEADS).to(tl.int64), tl.program_id(0) % HEADS
    start, end = run_of(t.query_lens, seq, tokens)
    rows, columns = tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    keys, values = head // (HEADS // KEY_HEADS) * KEY_DIM + rows, head * VALUE_DIM + columns
    real = columns < VALUE_DIM
    weight = tl.load(t.weight + columns, mask=real, other=0.0)
    speed, dt_bias = tl.exp(tl.load(t.a_log + head)), tl.load(t.dt_bias + head)

    slot = tl.load(t.loads + seq * load_stride).to(tl.int64)
    pointers, stored = _matrix(t, slot, slots, head, KEY_DIM, VALUE_DIM, ROWS, COLUMNS)
    state = tl.load(pointers, mask=stored, other=0.0) + nan_unless((slot >= -1) & (slot < slots))
    for token in loop(start, end):
        q = _unit(load_fp32(_at(t.query, token, keys), rows < KEY_DIM, 0.0)) * KEY_DIM**-0.5
        k = _unit(load_fp32(_at(t.key, token, keys), rows < KEY_DIM, 0.0))[:, None]
        v = load_fp32(_at(t.value, token, values), real, 0.0)
        rate = tl.sigmoid(widen(tl.load(_at(t.b, token, head))))
        state *= tl.exp(-speed * _softplus(widen(tl.load(_at(t.a, token, head))) + dt_bias))
        state += k * (rate * (v - tl.sum(k * state, 0)))[None, :]

        read = tl.sum(q[:, None] * state, 0)
        z = load_fp32(_at(t.z, token, values), real, 0.0)
        normed = read * tl.rsqrt(tl.sum(read * read, 0) / VALUE_DIM + eps)
        gated = narrow(normed * weight * (z * tl.sigmoid(z)), t.out[0].dtype.element_ty)
        tl.store(_at(t.out, token, values), gated, mask=real)
        target = tl.load(t.saves + token)
        if target >= 0:
            # Another thread may have the same element to load, or to store for an earlier token.
            tl.debug_barrier()
            into, live = _matrix(t, target, slots, head, KEY_DIM, VALUE_DIM, ROWS, COLUMNS)
            tl.store(into, state, mask=live)


@triton.jit
def _at(matrix: tl.tuple, row: tl.tensor, columns: tl.tensor) -> tl.tensor:
    return matrix[0] + row * matrix[1] + columns


@triton.jit
def _matrix(
    t: Tensors,
    slot: tl.tensor,
    slots: tl.tensor,
    head: tl.tensor,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The pointers to a head's state, and a mask that is empty unless the slot exists."""
    rows, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    height = tl.where((slot >= 0) & (slot < slots), KEY_DIM, 0)
    first = _at(t.states, slot, head * (KEY_DIM * VALUE_DIM))
    return first + (rows * VALUE_DIM + columns), (rows < height) & (columns < VALUE_DIM)


@triton.jit
def _unit(x: tl.tensor) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x, 0) + _UNIT_EPS)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """log(1 + e) would lose a small e. It is 2 atanh(s), with s = e / (2 + e) at most a third."""
    e = tl.exp(-tl.abs(x))
    s = e / (2 + e)
    series = s - s
    for term in tl.static_range(_SOFTPLUS_TERMS - 1, -1, -1):
        series = series * (s * s) + 2 / (2 * term + 1)
    return tl.maximum(x, 0.0) + s * series
