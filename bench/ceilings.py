"""This machine's memory bandwidth and FLOP rate, and the token rates that they allow."""

import time
from dataclasses import dataclass

from ..accelerated.cpu.build import TIERS
from ..accelerated.cpu.ceiling import stream_and_multiply
from ..accelerated.cpu.memory import lazy_zeros
from ..engine.kv_plan import BLOCK_SIZE
from ..engine.plan import Plan, available_memory

_STREAM_BYTES = 1 << 30  # well beyond the caches
_ROUNDS = 10_000_000
_TRIES = 7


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


def measure(plan: Plan) -> Ceilings | None:
    """With the instructions of the plan's linear kernel; None if that is not a C++ one."""
    tier = next(s.require().name for s in plan.selections if s.spec.op == "linear")
    if tier not in (t.name for t in TIERS):
        return None
    data = lazy_zeros(min(_STREAM_BYTES, available_memory() // 2)).fill_(1)
    bandwidth = flop_rate = 0.0
    for _ in range(_TRIES):
        start = time.perf_counter()
        stream_and_multiply(tier, data, 0)
        middle = time.perf_counter()
        flops = stream_and_multiply(tier, data[:0], _ROUNDS)
        flop_rate = max(flop_rate, flops / (time.perf_counter() - middle))
        bandwidth = max(bandwidth, len(data) / (middle - start))
    return Ceilings(bandwidth, flop_rate)


def step_cost(plan: Plan, seqs: int, tokens_each: int, context: float) -> tuple[float, float]:
    """The FLOPs of a step, and the bytes of weights and KV that it reads if routing is even."""
    config, tokens = plan.config, seqs * tokens_each
    head = config.vocab_size * config.hidden
    attended = config.heads * config.head_dim
    multiplies, weights, kv_bytes = float(seqs * head), float(head), 0.0
    for layer, layout in zip(config.layers, plan.kv.layouts, strict=True):
        shared = config.hidden * (config.qkv_width + attended + layer.routed * layer.experts)
        expert = 3 * config.hidden * layer.width
        window = layer.window or context
        seen = sum(min(context - back, window) for back in range(tokens_each)) / tokens_each
        multiplies += tokens * (shared + layer.top_k * expert + 2 * attended * seen)
        untouched = (1 - layer.top_k / layer.experts) ** tokens
        weights += shared + layer.experts * (1 - untouched) * expert
        kv_bytes += seqs * min(context, window + tokens_each - 1) * layout.page_bytes / BLOCK_SIZE
    return 2 * multiplies, weights * plan.dtype.itemsize + kv_bytes
