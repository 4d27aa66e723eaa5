"""Mamba-2's scan, in two launches that can be captured in a graph.

In the first, a program takes one head of one sequence through its tokens in order, with the state
in registers. The second is the norm, which spans heads. What passes between them stays in fp32.

It cannot raise for a bad index. A load from outside the states gives NaN, a save there is skipped,
and tokens that `query_lens` does not reach give zeros.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import next_power_of_2

from ...reference.ops.selective_scan import SelectiveScanSpec
from ..tensors import check_selective_scan
from .bindable import Bindable, tile_for
from .interpreter_safe import load_fp32, loop, narrow, widen
from .recurrent import at, load_state, save_state, softplus, warps_for
from .runs import run_of


class Tensors(NamedTuple):
    """Each of the first six is a pointer and the stride of its rows."""

    x: tl.tuple
    b: tl.tuple
    c: tl.tuple
    dt: tl.tuple
    z: tl.tuple
    states: tl.tuple
    a_log: tl.tensor
    dt_bias: tl.tensor
    d: tl.tensor
    loads: tl.tensor
    saves: tl.tensor
    query_lens: tl.tensor


class SelectiveScan(Bindable):
    spec: SelectiveScanSpec

    def bind(
        self,
        x: Tensor,
        b: Tensor,
        c: Tensor,
        dt: Tensor,
        z: Tensor,
        a_log: Tensor,
        dt_bias: Tensor,
        d: Tensor,
        weight: Tensor,
        states: Tensor,
        loads: Tensor,
        saves: Tensor,
        query_lens: Tensor,
        out: Tensor,
    ) -> Callable[[], None]:
        spec, indices = self.spec, (loads, saves, query_lens)
        by_token = {"x": x, "b": b, "c": c, "dt": dt, "z": z, "out": out}
        by_head = {"a_log": a_log, "dt_bias": dt_bias, "d": d}
        check_selective_scan(spec, by_token, by_head, weight, states, *indices, self._device)
        pairs = [(tensor, tensor.stride(0)) for tensor in (x, b, c, dt, z, states)]
        tensors = Tensors._make([*pairs, *by_head.values(), *indices])
        rows, columns = next_power_of_2(spec.state_dim), next_power_of_2(spec.head_dim)
        _, norm_columns, norm_warps = tile_for(spec.norm_width, 1)

        def call() -> None:
            gated = torch.zeros(x.shape, dtype=torch.float32, device=self._device)
            self._launch(
                selective_scan,
                len(loads) * spec.heads if len(x) else 0,
                *(tensors, gated, loads.stride(0), len(x), len(states)),
                *map(float, spec.step_limits),
                *(spec.heads, spec.head_dim, spec.groups, spec.state_dim, rows, columns),
                warps=warps_for(rows * columns),
            )()
            self._launch(
                norm_by_group,
                len(x) * spec.groups,
                *(gated, weight, (out, out.stride(0)), spec.eps),
                *(spec.groups, spec.norm_width, norm_columns),
                warps=norm_warps,
            )()

        return call


@triton.jit(do_not_specialize=("load_stride", "tokens", "slots"))
def selective_scan(
    t: Tensors,
    gated: tl.tensor,
    load_stride: tl.tensor,
    tokens: tl.tensor,
    slots: tl.tensor,
    min_step: tl.tensor,
    max_step: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    GROUPS: tl.constexpr,
    STATE_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    seq, head = (tl.program_id(0) // HEADS).to(tl.int64), tl.program_id(0) % HEADS
    start, end = run_of(t.query_lens, seq, tokens)
    rows, columns = tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    shared, own = head // (HEADS // GROUPS) * STATE_DIM + rows, head * HEAD_DIM + columns
    real = columns < HEAD_DIM
    speed, dt_bias = tl.exp(tl.load(t.a_log + head)), tl.load(t.dt_bias + head)
    d = tl.load(t.d + head)

    slot = tl.load(t.loads + seq * load_stride).to(tl.int64)
    state = load_state(t.states, slot, slots, head, STATE_DIM, HEAD_DIM, ROWS, COLUMNS)
    for token in loop(start, end):
        x = load_fp32(at(t.x, token, own), real, 0.0)
        b = load_fp32(at(t.b, token, shared), rows < STATE_DIM, 0.0)[:, None]
        c = load_fp32(at(t.c, token, shared), rows < STATE_DIM, 0.0)[:, None]
        step = softplus(widen(tl.load(at(t.dt, token, head))) + dt_bias)
        step = tl.where(step < min_step, min_step, tl.where(step > max_step, max_step, step))
        state = tl.exp(-speed * step) * state + b * (step * x)[None, :]

        z = load_fp32(at(t.z, token, own), real, 0.0)
        y = (tl.sum(c * state, 0) + d * x) * (z * tl.sigmoid(z))
        tl.store(gated + token * (HEADS * HEAD_DIM) + own, y, mask=real)
        target = tl.load(t.saves + token)
        save_state(state, t.states, target, slots, head, STATE_DIM, HEAD_DIM, ROWS, COLUMNS)


@triton.jit
def norm_by_group(
    gated: tl.tensor,
    weight: tl.tensor,
    out: tl.tuple,
    eps: tl.tensor,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    features, real = row % GROUPS * WIDTH + columns, columns < WIDTH
    y = tl.load(gated + row * WIDTH + columns, mask=real, other=0.0)
    y *= tl.rsqrt(tl.sum(y * y, 0) / WIDTH + eps)
    y *= tl.load(weight + features, mask=real, other=0.0)
    tl.store(at(out, row // GROUPS, features), narrow(y, out[0].dtype.element_ty), mask=real)
