"""The gated short convolution.

The states must be exact: each value is one fp32 product, or a copy. A slot that no token saves to
must keep what it held.

Budget: each tap's product may be rounded to fp32, and so may each addition, in any order. No
partial sum exceeds the sum of the terms' magnitudes. The gate multiplies that error, and its
product is rounded to fp32 and then to the dtype.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, count, pairwise
from typing import Literal, get_args

import torch
from torch import Tensor

from ...ops.definitions import ShortConvKernel
from ...ops.op import Arguments, Bound
from ...reference.ops.short_conv import ShortConvSpec
from ..harness import real_sizes as real
from ..harness.budget import U32, Expected, rounded_once, underflow_error
from ..harness.buffers import Buffers
from ..harness.record import Case, Record, Tensors
from .shared.values import DTYPES, LANES, activations, around, normal

#: What a sequence does with the states. It loads its own slot and saves there at its end; starts
#: from zeros; loads a slot that others load, and leaves snapshots; saves to the slot that it loads
#: at its first tokens and then a few times more; or saves nothing.
_Use = Literal["continues", "starts", "forks", "overwrites", "reads"]
_USES: tuple[_Use, ...] = get_args(_Use)
_BY_TOKEN = "x", "in_gate", "out_gate"
#: Of a thread's span of channels in C++, and of a Triton program.
_SPANS = 64, 256
#: Tokens of a Triton program, and how many lengths and how many saves it looks at in a step.
_ROWS, _SEQS_AT_ONCE, _SAVES_AT_ONCE = 8, 128, 512
_SEQUENCES_APART = 3


@dataclass(frozen=True)
class ShortConvCase(Case):
    dtype: torch.dtype
    #: The tokens of each sequence.
    lengths: tuple[int, ...]
    channels: int
    taps: int = 3
    bias: bool = False
    #: That of the first sequence. The others take the later ones in turn.
    use: _Use = "continues"
    extreme: bool = False
    #: How many times the batch has those sequences.
    repeats: int = 1
    #: Whether the states lie so far into their pool that their offsets overflow int32.
    far: bool = False


class ShortConvRecord(Record[ShortConvCase]):
    op = "short_conv"

    def cases(self) -> Iterator[ShortConvCase]:
        for dtype in DTYPES:
            case = partial(ShortConvCase, dtype)
            yield case((), 40)
            yield case((1, 0, 5, 1, 0), 40, bias=True)
            for channels in around(*LANES, *_SPANS):
                yield case((4, 1, 3), channels, bias=channels % 2 == 1, strided=True)
            for use in _USES:
                for length in (1, 2, 20):
                    yield case((length,), 24, use=use)
            for taps in (2, 4, 5, 8):
                yield case((taps + 4, 1, taps - 1, taps + 9, taps, 2, 2, 9), 20, taps, taps > 4)
            yield case(tuple(around(_ROWS)), 17, use="overwrites")
            yield case((30, 1, 12, 9), 328, strided=True)  # enough to be shared between threads
            yield case((13, 1, 2, 14), 36, extreme=True)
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

    def in_each_format(self, case: ShortConvCase) -> Iterator[ShortConvCase]:
        return (replace(case, dtype=dtype) for dtype in DTYPES)

    def spec(self, case: ShortConvCase) -> ShortConvSpec:
        return ShortConvSpec(case.channels, case.taps, case.dtype)

    def inputs(self, case: ShortConvCase, rng: torch.Generator) -> Tensors:
        lengths = case.lengths * case.repeats
        loads, saves, slots = _indices(lengths, case.use)
        # The place after the last slot is for -1.
        shuffled = torch.cat([torch.randperm(slots, generator=rng), torch.tensor([-1])])
        states = torch.full((slots, case.taps - 1, case.channels), torch.nan)
        loaded = shuffled[[slot for slot in set(loads) if slot >= 0]]
        states[loaded] = normal(rng, torch.float32, len(loaded), *states.shape[1:])
        draw = partial(activations, rng, case.dtype, sum(lengths), case.channels, degree=3)
        return {
            **{name: draw(extreme=case.extreme) for name in _BY_TOKEN},
            "weight": normal(rng, torch.float32, case.taps, case.channels, std=0.5),
            **({"bias": normal(rng, torch.float32, case.channels)} if case.bias else {}),
            "states": states,
            "loads": shuffled[loads].int(),
            "saves": shuffled[saves],
            "query_lens": torch.tensor(lengths, dtype=torch.int32),
        }

    def bind(
        self, kernel: ShortConvKernel, case: ShortConvCase, inputs: Tensors, buffers: Buffers
    ) -> Bound:
        given: dict[str, object] = {} if case.bias else {"bias": None}
        if (inputs["saves"] < 0).all():  # then the states are not an output, and must not change
            first = self.first_row(case)
            given["states"] = buffers.input("states", inputs["states"], rows=True, first=first)
        return self.bind_with(kernel, case, inputs, buffers, **given)

    def first_row(self, case: ShortConvCase) -> int:
        return -(-real.FAR_ELEMENTS // ((case.taps - 1) * case.channels)) if case.far else 0

    def case_of(self, spec: ShortConvSpec, call: Arguments) -> ShortConvCase:
        lengths = tuple(call["query_lens"].tolist())
        return ShortConvCase(
            spec.dtype, lengths, spec.channels, spec.taps, call["bias"] is not None
        )

    def narrowed(self, call: Arguments) -> Arguments:
        """If a call names no slot, none is read: the pool may hold anything, or nothing."""
        if (call["loads"] >= 0).any() or (call["saves"] >= 0).any():
            return call
        return {**call, "states": call["states"].new_zeros(1, *call["states"].shape[1:])}

    def expected(self, case: ShortConvCase, inputs: Tensors) -> dict[str, Expected]:
        gate, states = inputs["out_gate"].double(), inputs["states"].double()
        windows = gate.new_zeros(len(gate), case.taps, case.channels)
        for rows, seen in _runs(inputs):
            windows[rows] = seen.unfold(0, case.taps, 1).mT
        for token in (inputs["saves"] >= 0).nonzero().flatten().tolist():
            states[inputs["saves"][token]] = windows[token, 1:]
        terms = windows * inputs["weight"].double()
        bias = inputs["bias"].double() if case.bias else gate.new_zeros(())
        exact = gate * (terms.sum(1) + bias)
        summing = (case.taps + case.bias) * (terms.abs().sum(1) + bias.abs())
        error = U32 * (gate.abs() * summing + exact.abs() * (case.dtype != torch.float32))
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
                    **{name: inputs[name][own] for name in _BY_TOKEN},
                    "states": seen[None, start : start + case.taps - 1],
                    "loads": torch.zeros(1, dtype=torch.int32),
                    "saves": torch.full((stop - start,), -1),
                    "query_lens": torch.tensor([stop - start], dtype=torch.int32),
                }
                yield {**inputs, **chunk}, own


def _indices(lengths: tuple[int, ...], first: _Use) -> tuple[list[int], list[int], int]:
    """The loads, the saves and the number of slots. Slot 0 is shared, and the last is idle."""
    loads: list[int] = []
    saves: list[int] = []
    new = count(1)
    for turn, length in enumerate(lengths, _USES.index(first)):
        use, own, last = _USES[turn % len(_USES)], next(new), length - 1
        loads.append({"starts": -1, "forks": 0, "reads": 0}.get(use, own))
        for token in range(length):
            if use == "overwrites":
                saves.append(own if token < 2 or token % 5 == 4 else -1)
            elif use == "forks" and token % 3 == 0 and token < last:
                saves.append(next(new))
            else:
                saves.append(own if token == last and use != "reads" else -1)
    return loads, saves, next(new) + 1


def _runs(inputs: Tensors) -> Iterator[tuple[slice, Tensor]]:
    """Each sequence that has tokens: its rows, and its loaded state followed by its own u's."""
    u, states = inputs["in_gate"].float() * inputs["x"].float(), inputs["states"]
    spans = pairwise(accumulate(inputs["query_lens"].tolist(), initial=0))
    for (start, stop), slot in zip(spans, inputs["loads"].tolist(), strict=True):
        if stop > start:
            past = states[slot] if slot >= 0 else u.new_zeros(states.shape[1:])
            yield slice(start, stop), torch.cat([past, u[start:stop]])


RECORD = ShortConvRecord()
