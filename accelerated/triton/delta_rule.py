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
from .interpreter_safe import load_fp32, loop, narrow, widen
from .recurrent import at, load_state, save_state, softplus, warps_for
from .runs import run_of

_UNIT_EPS = tl.constexpr(UNIT_EPS)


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
            warps=warps_for(rows * columns),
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
    state = load_state(t.states, slot, slots, head, KEY_DIM, VALUE_DIM, ROWS, COLUMNS)
    for token in loop(start, end):
        q = _unit(load_fp32(at(t.query, token, keys), rows < KEY_DIM, 0.0)) * KEY_DIM**-0.5
        k = _unit(load_fp32(at(t.key, token, keys), rows < KEY_DIM, 0.0))[:, None]
        v = load_fp32(at(t.value, token, values), real, 0.0)
        rate = tl.sigmoid(widen(tl.load(at(t.b, token, head))))
        state *= tl.exp(-speed * softplus(widen(tl.load(at(t.a, token, head))) + dt_bias))
        state += k * (rate * (v - tl.sum(k * state, 0)))[None, :]

        read = tl.sum(q[:, None] * state, 0)
        z = load_fp32(at(t.z, token, values), real, 0.0)
        normed = read * tl.rsqrt(tl.sum(read * read, 0) / VALUE_DIM + eps)
        gated = narrow(normed * weight * (z * tl.sigmoid(z)), t.out[0].dtype.element_ty)
        tl.store(at(t.out, token, values), gated, mask=real)
        target = tl.load(t.saves + token)
        save_state(state, t.states, target, slots, head, KEY_DIM, VALUE_DIM, ROWS, COLUMNS)


@triton.jit
def _unit(x: tl.tensor) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x, 0) + _UNIT_EPS)
