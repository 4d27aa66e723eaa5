"""The short convolution.

The states must be exact: each value is one fp32 product, or a copy. A slot that no token saves to
must keep what it held.

Budget: each tap's product may be rounded to fp32, and so may each addition, in any order. No
partial sum exceeds the sum of the terms' magnitudes. A SiLU, whose slope is below 1.1, adds
its own error. The gate multiplies all that, and its product is rounded to fp32 and then to the
dtype.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ...ops.definitions import ShortConvKernel
from ...ops.op import Arguments, Bound
from ...reference.ops.short_conv import ShortConvSpec
from ..harness import real_sizes as real
from ..harness.budget import U32, Expected, rounded_once, underflow_error
from ..harness.buffers import Buffers
from ..harness.record import Case, Record, Tensors
from .shared import recurrent
from .shared.recurrent import USES, Use, silu_error
from .shared.values import DTYPES, EACH_DTYPE, LANES, activations, around, normal

_BY_TOKEN = "x", "in_gate", "out_gate"
#: Of a thread's span of channels in C++, and of a Triton program.
_SPANS = 64, 256
#: Tokens of a Triton program, and how many lengths and how many saves it looks at in a step.
_ROWS, _SEQS_AT_ONCE, _SAVES_AT_ONCE = 8, 128, 512
_SEQUENCES_APART = 3
_STEEPEST_SILU = 1.1


@dataclass(frozen=True)
class ShortConvCase(Case):
    dtype: torch.dtype
    #: The tokens of each sequence.
    lengths: tuple[int, ...]
    channels: int
    taps: int = 3
    bias: bool = False
    #: That of the first sequence. The others take the later ones in turn.
    use: Use = "continues"
    extreme: bool = False
    #: How many times the batch has those sequences.
    repeats: int = 1
    #: Whether the states lie so far into their pool that their offsets overflow int32.
    far: bool = False
    in_gate: bool = True
    out_gate: bool = True
    silu: bool = False


class ShortConvRecord(Record[ShortConvCase]):
    op = "short_conv"
    formats = EACH_DTYPE

    def cases(self) -> Iterator[ShortConvCase]:
        for dtype in DTYPES:
            case = partial(ShortConvCase, dtype)
            yield case((), 40)
            yield case((1, 0, 5, 1, 0), 40, bias=True)
            for channels in around(*LANES, *_SPANS):
                yield case((4, 1, 3), channels, bias=channels % 2 == 1, strided=True)
            for use in USES:
                for length in (1, 2, 20):
                    yield case((length,), 24, use=use)
            for taps in (2, 4, 5, 8):
                yield case((taps + 4, 1, taps - 1, taps + 9, taps, 2, 2, 9), 20, taps, taps > 4)
            yield case(tuple(around(_ROWS)), 17, use="overwrites")
            yield case((30, 1, 12, 9), 328, strided=True)  # enough to be shared between threads
            yield case((13, 1, 2, 14), 36, extreme=True)
            ungated = partial(case, taps=4, in_gate=False, out_gate=False, silu=True)
            yield ungated((11, 1, 3), 83, bias=True, strided=True)
            yield ungated((13, 1, 2, 14), 36, extreme=True)
            yield case((11, 1, 3), 19, in_gate=False, silu=True)
            yield case((11, 1, 3), 19, out_gate=False)

    def essential_cases(self) -> Iterator[ShortConvCase]:
        yield ShortConvCase(torch.bfloat16, (1, 4), 5, repeats=_SEQS_AT_ONCE // 2 + 2)
        yield ShortConvCase(torch.bfloat16, (_SAVES_AT_ONCE + 9,), 5)

    def large_cases(self) -> dict[str, ShortConvCase]:
        case = partial(ShortConvCase, torch.bfloat16)
        return {
            "tokens": case((real.TOKENS,), 16),
            "sequences": case((1, 4), 16, repeats=-(-real.SEQUENCES // 2)),
            "channels": case((5, 1), real.HIDDEN, bias=True),
        }

    def far_cases(self) -> dict[str, ShortConvCase]:
        case = partial(ShortConvCase, torch.bfloat16, (5, 1, 4), 64)
        return {"slot index": case(far=True), "row offset": case(spread=True)}

    def spec(self, case: ShortConvCase) -> ShortConvSpec:
        return ShortConvSpec(case.channels, case.taps, case.dtype, case.silu)

    def inputs(self, case: ShortConvCase, rng: torch.Generator) -> Tensors:
        lengths, shape = case.lengths * case.repeats, (case.taps - 1, case.channels)
        slots = recurrent.slot_inputs(
            rng, lengths, case.use, lambda count: normal(rng, torch.float32, count, *shape)
        )
        draw = partial(activations, rng, case.dtype, sum(lengths), case.channels, degree=3)
        return {
            **{name: draw(extreme=case.extreme) for name in _BY_TOKEN if getattr(case, name, True)},
            "weight": normal(rng, torch.float32, case.taps, case.channels, std=0.5),
            **({"bias": normal(rng, torch.float32, case.channels)} if case.bias else {}),
            **slots,
        }

    def bind(
        self, kernel: ShortConvKernel, case: ShortConvCase, inputs: Tensors, buffers: Buffers
    ) -> Bound:
        given = recurrent.unsaved_states(inputs, buffers, self.first_row(case))
        given |= {name: None for name in ("in_gate", "out_gate", "bias") if name not in inputs}
        return self.bind_with(kernel, case, inputs, buffers, **given)

    def first_row(self, case: ShortConvCase) -> int:
        return -(-real.FAR_ELEMENTS // ((case.taps - 1) * case.channels)) if case.far else 0

    def case_of(self, spec: ShortConvSpec, call: Arguments) -> ShortConvCase:
        lengths = tuple(call["query_lens"].tolist())
        has: dict[str, Any] = {n: call[n] is not None for n in ("in_gate", "out_gate", "bias")}
        return ShortConvCase(spec.dtype, lengths, spec.channels, spec.taps, silu=spec.silu, **has)

    def narrowed(self, call: Arguments) -> Arguments:
        return recurrent.without_unused_pool(call)

    def expected(self, case: ShortConvCase, inputs: Tensors) -> dict[str, Expected]:
        gate = inputs.get("out_gate", torch.ones_like(inputs["x"])).double()
        states = inputs["states"].double()
        windows = gate.new_zeros(len(gate), case.taps, case.channels)
        for rows, seen in _runs(inputs):
            windows[rows] = seen.unfold(0, case.taps, 1).mT
        for token in (inputs["saves"] >= 0).nonzero().flatten().tolist():
            states[inputs["saves"][token]] = windows[token, 1:]
        terms = windows * inputs["weight"].double()
        bias = inputs["bias"].double() if case.bias else gate.new_zeros(())
        sums = terms.sum(1) + bias
        error = U32 * (case.taps + case.bias) * (terms.abs().sum(1) + bias.abs())
        if case.silu:
            sums, error = sums * sums.sigmoid(), _STEEPEST_SILU * error + silu_error(sums)
        exact = gate * sums
        error = gate.abs() * error + U32 * exact.abs() * (case.dtype != torch.float32)
        return {
            "out": rounded_once(exact, case.dtype, error),
            "states": Expected(states, states.new_full((1,), underflow_error(torch.float32))),
        }

    def parts(self, case: ShortConvCase, inputs: Tensors) -> Iterator[tuple[Tensors, slice]]:
        """The last sequences, each alone and in chunks, from the state that a save would leave."""
        for rows, seen in list(_runs(inputs))[-_SEQUENCES_APART:]:
            length = rows.stop - rows.start
            for start, stop in pairwise(sorted({0, length // 3, length - 1, length})):
                own = slice(rows.start + start, rows.start + stop)
                chunk = {
                    **{name: inputs[name][own] for name in _BY_TOKEN if name in inputs},
                    "states": seen[None, start : start + case.taps - 1],
                    "loads": torch.zeros(1, dtype=torch.int32),
                    "saves": torch.full((stop - start,), -1),
                    "query_lens": torch.tensor([stop - start], dtype=torch.int32),
                }
                yield {**inputs, **chunk}, own


def _runs(inputs: Tensors) -> Iterator[tuple[slice, Tensor]]:
    """Each sequence that has tokens: its rows, and its loaded state followed by its own u's."""
    u, states = inputs["x"].float(), inputs["states"]
    if "in_gate" in inputs:
        u = inputs["in_gate"].float() * u
    for rows, slot in recurrent.runs(inputs):
        past = states[slot] if slot >= 0 else u.new_zeros(states.shape[1:])
        yield rows, torch.cat([past, u[rows]])


RECORD = ShortConvRecord()
