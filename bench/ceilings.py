"""This machine's memory bandwidth and FLOP rate, and the token rates that they allow."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from ..engine.metrics import peak
from ..engine.metrics.cost import CostModel
from ..engine.planning.plan import Plan

_STREAM_BYTES, _ROUNDS, _TRIES = peak.STREAM_BYTES, peak.ROUNDS, 7


@dataclass(frozen=True)
class Ceilings:
    bytes_per_second: float
    flops_per_second: float

    def tokens_per_second(self, plan: Plan, seqs: int, tokens_each: int, context: float) -> float:
        """For steps in which each of `seqs` sequences computes its last `tokens_each` tokens."""
        flops, nbytes = step_cost(plan, seqs, tokens_each, context)
        return (
            seqs * tokens_each / max(flops / self.flops_per_second, nbytes / self.bytes_per_second)
        )


def meter(plan: Plan) -> Callable[[], Ceilings | None]:
    """Measures with the instructions of the plan's experts kernel; None if that is not a C++ one.

    It keeps its buffer: in a virtual machine, freeing that much can slow the next few seconds.
    """
    buffer = functools.cache(peak.stream_buffer)

    def measure() -> Ceilings | None:
        rates = peak.peak_rates(plan, _STREAM_BYTES, _ROUNDS, _TRIES, buffer)
        return Ceilings(*rates) if rates else None

    return measure


def step_cost(plan: Plan, seqs: int, tokens_each: int, context: float) -> tuple[float, float]:
    """The FLOPs of a step, and the bytes of weights and KV that it reads if routing is even."""
    model = CostModel(plan)
    cost = model.forward([(tokens_each, context)] * seqs) + model.head(seqs)
    return cost.flops, cost.read_bytes
