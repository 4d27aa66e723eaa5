"""What the records of ops with a recurrent state share: its slots, and the errors of gates."""

from collections.abc import Callable, Iterator
from itertools import accumulate, count, pairwise
from typing import Literal, get_args

import torch
from torch import Tensor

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
