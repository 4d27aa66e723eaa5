"""The short convolution, in one launch that can be captured in a graph.

Each program takes `COLUMNS` channels. One for each sequence does all that touches a state: the
first `TAPS - 1` tokens, and every save. So a sequence may save to the slot that it loads. The other
tokens need only the inputs, and a program takes `ROWS` of them.

It cannot raise for a bad index. A load from outside the states gives NaN, a save there is skipped,
and tokens that `query_lens` does not reach are left alone.
"""

from collections.abc import Callable
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from ...reference.ops.short_conv import ShortConvSpec
from ..tensors import check_short_conv
from .bindable import Bindable
from .interpreter_safe import load_fp32, loop, nan_unless, narrow
from .runs import SEQS_AT_ONCE, run_of, some_lengths

_ROWS, _MOST_COLUMNS = 8, 256
#: Of a mask with one for each of a program's tokens, and for those that they see.
_BITS = tl.constexpr(31)
_SAVES_AT_ONCE = tl.constexpr(512)


class Tensors(NamedTuple):
    """Each of the first four is a pointer and the stride of its rows."""

    x: tl.tuple
    in_gate: tl.tuple | None
    out_gate: tl.tuple | None
    out: tl.tuple
    weight: tl.tensor
    states: tl.tensor
    state_stride: tl.tensor
    loads: tl.tensor
    saves: tl.tensor
    query_lens: tl.tensor


class ShortConv(Bindable):
    spec: ShortConvSpec

    def bind(
        self,
        x: Tensor,
        in_gate: Tensor | None,
        out_gate: Tensor | None,
        weight: Tensor,
        bias: Tensor | None,
        states: Tensor,
        loads: Tensor,
        saves: Tensor,
        query_lens: Tensor,
        out: Tensor,
    ) -> Callable[[], None]:
        spec, tokens, seqs = self.spec, len(x), len(loads)
        by_token = {"x": x, "in_gate": in_gate, "out_gate": out_gate, "out": out}
        indices = loads, saves, query_lens
        check_short_conv(spec, by_token, weight, bias, states, *indices, self._device)
        pairs = [None if t is None else (t, t.stride(0)) for t in by_token.values()]
        tensors = Tensors._make([*pairs, weight, states, states.stride(0), *indices])
        columns = min(next_power_of_2(max(spec.channels, 1)), _MOST_COLUMNS)
        tasks = seqs + cdiv(tokens, _ROWS) if tokens else 0
        return self._launch(
            short_conv,
            tasks * cdiv(spec.channels, columns),
            *(tensors, bias, loads.stride(0), tokens, seqs, len(states)),
            *(spec.channels, spec.taps, spec.silu, _ROWS, columns),
            warps=4,
        )


@triton.jit(do_not_specialize=("load_stride", "tokens", "seqs", "slots"))
def short_conv(
    a: Tensors,
    bias: tl.tensor | None,
    load_stride: tl.tensor,
    tokens: tl.tensor,
    seqs: tl.tensor,
    slots: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    SILU: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    PARTS: tl.constexpr = (CHANNELS + COLUMNS - 1) // COLUMNS
    task = (tl.program_id(0) // PARTS).to(tl.int64)
    columns = tl.program_id(0) % PARTS * COLUMNS + tl.arange(0, COLUMNS)
    if task < seqs:
        start, end = run_of(a.query_lens, task, tokens)
        slot = tl.load(a.loads + task * load_stride).to(tl.int64)
        state = a.states + slot * a.state_stride + columns
        known = (slot >= -1) & (slot < slots)
        stored = _only_if(known & (slot >= 0), columns, CHANNELS)
        seen: tl.tuple = ()
        for j in tl.static_range(TAPS - 1):
            past = tl.load(state + j * CHANNELS, mask=stored, other=0.0)
            seen += (tl.where(stored, past, nan_unless(known)),)
        for j in tl.static_range(TAPS - 1):
            token = start + j
            own = _only_if(token < end, columns, CHANNELS)
            seen += (_gated(a, token, columns, own),)
            _finish(a, bias, seen[j:], token, columns, own, CHANNELS, TAPS, SILU)
            target = tl.load(a.saves + token, mask=token < end, other=-1)
            _save(a, seen[j + 1 :], target, slots, columns, CHANNELS, TAPS)
        _save_later_states(a, start + TAPS - 1, end, slots, columns, CHANNELS, TAPS)
    else:
        first, places = (task - seqs) * ROWS, tl.arange(0, ROWS)[:, None]
        starts, end = _starts(a, first - (TAPS - 2), tokens, seqs)
        # A token sees no state if neither it nor the TAPS - 2 before it begin a run.
        rows, clear = first + places, (starts >> places) & ((1 << TAPS - 1) - 1) == 0
        live = clear & (rows < end) & (columns < CHANNELS)
        window: tl.tuple = ()
        for j in tl.static_range(TAPS):
            window += (_gated(a, rows - (TAPS - 1 - j), columns, live),)
        _finish(a, bias, window, rows, columns, live, CHANNELS, TAPS, SILU)


@triton.jit
def _starts(
    a: Tensors, first: tl.tensor, tokens: tl.tensor, seqs: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Bits that say which tokens from `first` on begin a run, and where the last run ends."""
    bits, listed = 0, first - first
    for step in loop(0, (seqs + (SEQS_AT_ONCE - 1)) // SEQS_AT_ONCE):
        lengths = some_lengths(a.query_lens, step, seqs)
        at = listed + tl.cumsum(lengths, 0) - lengths - first
        near = (lengths > 0) & (at >= 0) & (at < _BITS)
        bits += tl.sum(near.to(tl.int32) << tl.where(near, at, 0).to(tl.int32), 0)
        listed += tl.sum(lengths, 0)
    return bits, tl.minimum(listed, tokens)


@triton.jit
def _only_if(condition: tl.tensor, columns: tl.tensor, CHANNELS: tl.constexpr) -> tl.tensor:
    """A mask of the real columns, or of none. The interpreter cannot broadcast a lone boolean."""
    return columns < tl.where(condition, CHANNELS, 0)


@triton.jit
def _at(matrix: tl.tuple, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    return matrix[0] + rows * matrix[1] + columns


@triton.jit
def _gated(a: Tensors, rows: tl.tensor, columns: tl.tensor, live: tl.tensor) -> tl.tensor:
    u = load_fp32(_at(a.x, rows, columns), live, 0.0)
    if a.in_gate is not None:
        u *= load_fp32(_at(a.in_gate, rows, columns), live, 0.0)
    return u


@triton.jit
def _finish(
    a: Tensors,
    bias: tl.tensor | None,
    window: tl.tuple,
    rows: tl.tensor,
    columns: tl.tensor,
    live: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    SILU: tl.constexpr,
) -> None:
    """Writes these tokens' outputs. `window` has the gated input for each tap."""
    total = tl.full(live.shape, 0, tl.float32)
    if bias is not None:
        total += tl.load(bias + columns, mask=columns < CHANNELS, other=0.0)
    for j in tl.static_range(TAPS):
        tap = tl.load(a.weight + j * CHANNELS + columns, mask=columns < CHANNELS, other=0.0)
        total += tap * window[j]
    if SILU:
        total *= tl.sigmoid(total)
    if a.out_gate is not None:
        total *= load_fp32(_at(a.out_gate, rows, columns), live, 0.0)
    tl.store(_at(a.out, rows, columns), narrow(total, a.out[0].dtype.element_ty), mask=live)


@triton.jit
def _save(
    a: Tensors,
    state: tl.tuple,
    slot: tl.tensor,
    slots: tl.tensor,
    columns: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
) -> None:
    # Another thread may have the same element to load, or to store for an earlier token.
    tl.debug_barrier()
    live = _only_if((slot >= 0) & (slot < slots), columns, CHANNELS)
    for j in tl.static_range(TAPS - 1):
        tl.store(a.states + slot * a.state_stride + j * CHANNELS + columns, state[j], mask=live)


@triton.jit
def _save_later_states(
    a: Tensors,
    first: tl.tensor,
    end: tl.tensor,
    slots: tl.tensor,
    columns: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
) -> None:
    """Those after the tokens from `first` to `end`, in order. Few tokens have one."""
    while first < end:
        some = first + tl.arange(0, _SAVES_AT_ONCE)
        saved = tl.load(a.saves + some, mask=some < end, other=-1) >= 0
        # The next that saves, or else the last that was looked at.
        token = tl.min(tl.where(saved, some, tl.minimum(first + _SAVES_AT_ONCE, end) - 1), 0)
        state: tl.tuple = ()
        for j in tl.static_range(TAPS - 1):
            state += (_gated(a, token - (TAPS - 2 - j), columns, columns < CHANNELS),)
        _save(a, state, tl.load(a.saves + token), slots, columns, CHANNELS, TAPS)
        first = token + 1
