"""The sampler's speed targets, each beside plain PyTorch in the same run."""

import statistics
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import psutil
import torch
from torch import Tensor

from ..ops.layers.sample import Sampler, sample
from ..reference.sampling.sampling_params import SamplingParams

ROWS, VOCAB_SIZE = 128, 151936
TOP_P = 0.9
MEMORY_TARGET_MIB = 8
#: The standard deviation of the logits. Top-p keeps most of a flat row, and tens of a peaked one.
SPREADS = {"flat": 1.0, "peaked": 6.0}

_MIB = 2**20
_SECONDS_PER_TIMING = 0.5
_MIN_RUNS = 3


def _argmax(logits: Tensor) -> Tensor:
    return logits.argmax(1)


def _softmax_and_draw(logits: Tensor) -> Tensor:
    probabilities = logits.softmax(1, dtype=torch.float32)
    return probabilities.div_(torch.empty_like(probabilities).exponential_()).argmax(1)


def _sorted_top_p(logits: Tensor) -> Tensor:
    values, order = logits.float().sort(1, descending=True)
    probabilities = values.softmax(1)
    values.masked_fill_(probabilities.cumsum(1) - probabilities >= TOP_P, -torch.inf)
    return order.gather(1, _softmax_and_draw(values)[:, None])


@dataclass(frozen=True)
class _Case:
    name: str
    params: SamplingParams
    baseline: Callable[[Tensor], Tensor]
    shapes: tuple[str, ...]
    #: The speed-up over the baseline to reach on a CPU.
    cpu_speedup: float
    #: On a GPU: the same, or else the most time to take, in reads of the logits.
    gpu_speedup: float | None = None
    gpu_reads: float | None = None


_CASES = (
    _Case("greedy", SamplingParams(temperature=0), _argmax, ("flat",), 10, gpu_reads=3),
    _Case("plain", SamplingParams(), _softmax_and_draw, tuple(SPREADS), 50, gpu_reads=3),
    _Case(f"top-p {TOP_P}", SamplingParams(top_p=TOP_P), _sorted_top_p, tuple(SPREADS), 80, 10),
)


def run(
    device: torch.device | str = "cpu",
    backend: str = "auto",
    rows: int = ROWS,
    vocab_size: int = VOCAB_SIZE,
) -> list[dict[str, Any]]:
    """One result for each case. Times are medians of whole `sample` calls, host work included."""
    return list(_results(torch.device(device), backend, rows, vocab_size))


def format(results: list[dict[str, Any]]) -> str:
    first = results[0]
    lines = [
        f"sampler: {first['rows']} x {first['vocab_size']:,} bf16 on {first['device']}, "
        f"backend {first['backend']}; one read of the logits takes {first['read_ms']:.3f} ms",
        f"{'case':<11}{'logits':<8}{'ms':>9}{'PyTorch ms':>12}{'speed-up':>10}{'reads':>7}"
        f"{'extra MiB':>11}  target",
    ]
    for r in results:
        lines.append(
            f"{r['case']:<11}{r['logits']:<8}{r['ms']:>9.3f}{r['pytorch_ms']:>12.3f}"
            f"{r['speedup']:>9.1f}x{r['reads']:>7.1f}{r['extra_mib']:>11.2f}"
            f"  {r['target']}: {'met' if r['met'] else 'MISSED'}"
        )
    return "\n".join(lines)


def _results(
    device: torch.device, backend: str, rows: int, vocab_size: int
) -> Iterator[dict[str, Any]]:
    chosen = Sampler(vocab_size, torch.bfloat16, device, backend).backend
    normal = torch.randn(rows, vocab_size, generator=torch.Generator().manual_seed(0))
    inputs = {shape: (normal * std).to(device, torch.bfloat16) for shape, std in SPREADS.items()}
    del normal
    # As integers, so that no conversion slows the read.
    read_ms = _median_ms(inputs["flat"].view(torch.int16).amax, device)
    for case in _CASES:
        for shape in case.shapes:
            ours = partial(sample, inputs[shape], case.params, backend=chosen)
            extra_mib = _extra_bytes(ours, device) / _MIB
            ms = _median_ms(ours, device)
            pytorch_ms = _median_ms(partial(case.baseline, inputs[shape]), device)
            speedup = case.cpu_speedup if device.type == "cpu" else case.gpu_speedup
            if speedup:
                target, met = f"at least {speedup:g}x", pytorch_ms >= speedup * ms
            else:
                reads = case.gpu_reads or 0
                target, met = f"at most {reads:g} reads", ms <= reads * read_ms
            yield {
                "case": case.name,
                "logits": shape,
                "rows": rows,
                "vocab_size": vocab_size,
                "device": str(device),
                "backend": chosen,
                "ms": ms,
                "pytorch_ms": pytorch_ms,
                "read_ms": read_ms,
                "speedup": pytorch_ms / ms,
                "reads": ms / read_ms,
                "extra_mib": extra_mib,
                "target": f"{target}, under {MEMORY_TARGET_MIB} MiB",
                "met": met and extra_mib < MEMORY_TARGET_MIB,
            }


def _median_ms(call: Callable[[], object], device: torch.device) -> float:
    def once() -> float:
        start = time.perf_counter()
        call()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter() - start

    once()
    times: list[float] = []
    deadline = time.perf_counter() + _SECONDS_PER_TIMING
    while len(times) < _MIN_RUNS or time.perf_counter() < deadline:
        times.append(once())
    return 1000 * statistics.median(times)


def _extra_bytes(call: Callable[[], object], device: torch.device) -> int:
    """The peak of memory above that before the call: the allocator's on a GPU, else resident."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before
    process, done = psutil.Process(), threading.Event()
    resident: list[int] = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.0002):
            resident.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        for _ in range(_MIN_RUNS):
            call()
    finally:
        done.set()
        watcher.join()
    return max(*resident, process.memory_info().rss) - resident[0]
