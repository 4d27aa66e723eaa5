"""Measures the most that this machine can read and multiply in a second."""

import statistics
import time
from collections.abc import Callable

import torch

from ...accelerated.cpu.ceiling import stream_and_multiply
from ...accelerated.cpu.memory import lazy_zeros
from ...accelerated.native.build import TIERS
from ...reference.ops.experts import ExpertsSpec
from ..planning.placement import available_memory, free_memory
from ..planning.plan import Plan

STREAM_BYTES = 1 << 30  # well beyond the caches
ROUNDS = 10_000_000
_GPU_MATRIX_SIDE, _GPU_CALLS = 4096, 20


def stream_buffer(stream_bytes: int) -> torch.Tensor:
    return lazy_zeros(min(stream_bytes, available_memory() // 2)).fill_(1)


def peak_rates(
    plan: Plan,
    stream_bytes: int,
    rounds: int,
    tries: int,
    buffer: Callable[[int], torch.Tensor] = stream_buffer,
) -> tuple[float, float] | None:
    """Bytes and FLOPs a second, with the experts' instructions. None if theirs is no C++ kernel."""
    if plan.device.type == "cuda":
        return _torch_rates(plan, stream_bytes, tries)
    each = ((s.spec, s) for s in plan.selections)
    spec, experts = next((spec, s) for spec, s in each if isinstance(spec, ExpertsSpec))
    tier = experts.require().name
    if tier not in (t.name for t in TIERS):
        return None
    data = buffer(stream_bytes)
    bandwidth, flop_rates = 0.0, dict.fromkeys(spec.formats, 0.0)
    for _ in range(tries):
        start = time.perf_counter()
        stream_and_multiply(tier, data, 0)
        bandwidth = max(bandwidth, len(data) / (time.perf_counter() - start))
        for format, best in flop_rates.items():
            start = time.perf_counter()
            flops = stream_and_multiply(tier, data[:0], rounds, format)
            flop_rates[format] = max(best, flops / (time.perf_counter() - start))
    # An expert's matrices are of one size, so their times add.
    return bandwidth, statistics.harmonic_mean([flop_rates[one] for one in spec.formats])


def _torch_rates(
    plan: Plan, stream_bytes: int, tries: int, side: int = _GPU_MATRIX_SIDE
) -> tuple[float, float]:
    """Those of torch's copy, reads and writes together, and of its matrix product."""
    device, wait = plan.device, torch.get_device_module(plan.device).synchronize

    def calls_a_second(call: Callable[[], object]) -> float:
        wait(device)
        start = time.perf_counter()
        for _ in range(_GPU_CALLS):
            call()
        wait(device)
        return _GPU_CALLS / (time.perf_counter() - start)

    length = min(stream_bytes, free_memory(device, plan.place) // 4)
    source, target = torch.ones(2, length, dtype=torch.uint8, device=device)
    matrix = torch.ones(side, side, dtype=plan.dtype, device=device)
    copies = max(calls_a_second(lambda: target.copy_(source)) for _ in range(tries))
    products = max(calls_a_second(lambda: matrix @ matrix) for _ in range(tries))
    return 2 * length * copies, 2 * side**3 * products
