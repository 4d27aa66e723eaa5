"""Measures the most that this machine can read and multiply in a second."""

import time

from ..accelerated.cpu.build import TIERS
from ..accelerated.cpu.ceiling import stream_and_multiply
from ..accelerated.cpu.memory import lazy_zeros
from .plan import Plan, available_memory

STREAM_BYTES = 1 << 30  # well beyond the caches
ROUNDS = 10_000_000


def peak_rates(
    plan: Plan, stream_bytes: int, rounds: int, tries: int
) -> tuple[float, float] | None:
    """Bytes and FLOPs a second, with the experts' instructions. None if theirs is no C++ kernel."""
    experts = next(s for s in plan.selections if s.spec.op == "experts")
    tier = experts.require().name
    if tier not in (t.name for t in TIERS):
        return None
    data = lazy_zeros(min(stream_bytes, available_memory() // 2)).fill_(1)
    bandwidth = flop_rate = 0.0
    for _ in range(tries):
        start = time.perf_counter()
        stream_and_multiply(tier, data, 0)
        middle = time.perf_counter()
        flops = stream_and_multiply(tier, data[:0], rounds, getattr(experts.spec, "weights", None))
        flop_rate = max(flop_rate, flops / (time.perf_counter() - middle))
        bandwidth = max(bandwidth, len(data) / (middle - start))
    return bandwidth, flop_rate
