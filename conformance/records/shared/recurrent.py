"""What the records of ops with a recurrent state share: its slots, and the errors of gates."""

from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate, count, pairwise
from typing import Literal, get_args

import torch
from torch import Tensor
from torch.nn.functional import softplus

from ....ops.op import Arguments
from ...harness.budget import U32
from ...harness.buffers import Buffers
from ...harness.record import Tensors

#: What a sequence does with the states. It loads its own slot and saves there at its end; starts
#: from zeros; loads a slot that others load, and leaves snapshots; saves to the slot that it loads
#: at its first tokens and then a few times more; or saves nothing.
Use = Literal["continues", "starts", "forks", "overwrites", "reads"]
USES: tuple[Use, ...] = get_args(Use)
#: An exponential below this may be taken for zero.
_LEAST_EXP = 2.0**-125
#: And so may a decay below this.
_LEAST_DECAY = 2.0**-100
_SEQUENCES_APART = 3


def slot_inputs(
    rng: torch.Generator, lengths: tuple[int, ...], first: Use, draw: Callable[[int], Tensor]
) -> dict[str, Tensor]:
    """The states and their indices. `draw(n)` gives the n that are loaded; the rest are NaN."""
    loads, saves, slots = _indices(lengths, first)
    # The place after the last slot is for -1.
    shuffled = torch.cat([torch.randperm(slots, generator=rng), torch.tensor([-1])])
    loaded = shuffled[[slot for slot in set(loads) if slot >= 0]]
    drawn = draw(len(loaded))
    states = torch.full((slots, *drawn.shape[1:]), torch.nan)
    states[loaded] = drawn
    return {
        "states": states,
        "loads": shuffled[loads].int(),
        "saves": shuffled[saves],
        "query_lens": torch.tensor(lengths, dtype=torch.int32),
    }


def unsaved_states(inputs: Tensors, buffers: Buffers, first: int) -> dict[str, object]:
    """If no token saves, the states are not an output, and must not change."""
    if (inputs["saves"] >= 0).any():
        return {}
    return {"states": buffers.input("states", inputs["states"], rows=True, first=first)}


def without_unused_pool(call: Arguments) -> Arguments:
    """If a call names no slot, none is read: the pool may hold anything, or nothing."""
    if (call["loads"] >= 0).any() or (call["saves"] >= 0).any():
        return call
    return {**call, "states": call["states"].new_zeros(1, *call["states"].shape[1:])}


def runs(inputs: Tensors) -> Iterator[tuple[slice, int]]:
    """Each sequence that has tokens: its rows, and the slot that it loads."""
    spans = pairwise(accumulate(inputs["query_lens"].tolist(), initial=0))
    for (start, stop), slot in zip(spans, inputs["loads"].tolist(), strict=True):
        if stop > start:
            yield slice(start, stop), slot


def last_runs_alone(inputs: Tensors, by_token: Iterable[str]) -> Iterator[tuple[Tensors, slice]]:
    """The last sequences, each alone: whole, and cut short."""
    for rows, slot in list(runs(inputs))[-_SEQUENCES_APART:]:
        for length in sorted({rows.stop - rows.start, (rows.stop - rows.start + 1) // 2}):
            own = slice(rows.start, rows.start + length)
            alone = {
                **{name: inputs[name][own] for name in by_token},
                "loads": torch.tensor([slot], dtype=torch.int32),
                "saves": torch.full((length,), -1),
                "query_lens": torch.tensor([length], dtype=torch.int32),
            }
            yield {**inputs, **alone}, own


def side_by_side(states: Tensor, inputs: Tensors) -> tuple[Tensor, list[Tensor]]:
    """The state that each run starts from, longest first, and the runs' tokens at each turn."""
    lengths, order = inputs["query_lens"].long().sort(descending=True)
    starts = (inputs["query_lens"].cumsum(0) - inputs["query_lens"])[order]
    loads = inputs["loads"][order].long()
    first = states.new_zeros(len(order), *states.shape[1:])
    first[loads >= 0] = states[loads[loads >= 0]]
    turns = range(max(lengths.tolist(), default=0))
    return first, [starts[lengths > turn] + turn for turn in turns]


def mix_extremes(by_token: Tensors) -> None:
    """Makes a token extreme in several ways. The NaNs stay together, since one would last."""
    for shift, tensor in enumerate(by_token.values()):
        tensor[:4] = tensor[:4].roll(shift, 0)


def steps(raw: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """softplus(raw + bias), and the most that it errs by."""
    x = raw.double() + bias.double()
    step = softplus(x, threshold=torch.inf).where(x < 100, x)
    # x is rounded, and so is exp(-|x|), to which the softplus is no more sensitive than to x.
    error = U32 * x.abs() * x.sigmoid() + (-x.abs()).sigmoid() * exp_error(x) + 6 * U32 * step
    return step, error + _LEAST_EXP


def decays(a_log: Tensor, step: Tensor, step_error: Tensor) -> tuple[Tensor, Tensor]:
    """exp(-exp(a_log) * step), and the most that it errs by."""
    a_log = a_log.double()
    exponent = a_log.exp() * step
    relative = a_log.exp() * step_error + exponent * (exp_error(a_log) + U32) + exp_error(exponent)
    decay = (-exponent).exp()
    return decay, decay * relative + _LEAST_DECAY


def through_norm(x: Tensor, error: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The root that an RMS norm divides x by, and the error of its result, times that root."""
    root = (x.square().mean(-1, keepdim=True) + eps).sqrt()
    through_root = error.square().mean(-1, keepdim=True).sqrt() / root
    return root, error + x.abs() * (through_root + length_error(x.shape[-1]) + 2 * U32)


def length_error(terms: int) -> float:
    """Relative: half of `sum_error` for terms of one sign, and then a root, a quotient and more."""
    return float(U32 * ((2 * terms) ** 0.5 + 6))


def exp_error(x: Tensor) -> Tensor:
    """Relative. A GPU rounds x log2(e), and its factor, before it takes a power of two."""
    return U32 * (2 * x.abs() + 6)


def sigmoid_error(x: Tensor) -> Tensor:
    """Of an exponential, a sum, and a quotient that may lose 4 U32."""
    return x.sigmoid() * ((-x).sigmoid() * exp_error(x) + 5 * U32) + _LEAST_EXP


def silu_error(x: Tensor) -> Tensor:
    return x.abs() * (sigmoid_error(x) + U32 * x.sigmoid())


def _indices(lengths: tuple[int, ...], first: Use) -> tuple[list[int], list[int], int]:
    """The loads, the saves and the number of slots. Slot 0 is shared, and the last is idle."""
    loads: list[int] = []
    saves: list[int] = []
    new = count(1)
    for turn, length in enumerate(lengths, USES.index(first)):
        use, own, last = USES[turn % len(USES)], next(new), length - 1
        loads.append({"starts": -1, "forks": 0, "reads": 0}.get(use, own))
        for token in range(length):
            if use == "overwrites":
                saves.append(own if token < 2 or token % 5 == 4 else -1)
            elif use == "forks" and token % 3 == 0 and token < last:
                saves.append(next(new))
            else:
                saves.append(own if token == last and use != "reads" else -1)
    return loads, saves, next(new) + 1
