"""Times calls on any device, and the plain copy that their bandwidth is compared with."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..accelerated.cuda.capture import CudaCapturer

#: Of the copy's bandwidth, for a GPU.
TARGET_SHARE = 0.7

Call = Callable[[], object]


def seconds_each(calls: Sequence[Call], device: torch.device, timings: int, backend: str) -> float:
    """The mean time of `calls` in the median of some timings, after a round that may compile.

    Our GPU backends' calls are replayed as one graph, as in decoding: Python takes longer to launch
    some of them than they take to run.
    """

    def run() -> None:
        for call in calls:
            call()

    run()
    captured = device.type == "cuda" and backend in ("cuda", "triton")
    timed = CudaCapturer(device).record(run) if captured else run
    wait, seconds = torch.get_device_module(device).synchronize, []
    for _ in range(timings):
        wait(device)
        start = time.perf_counter()
        timed()
        wait(device)
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds) / len(calls)


def copy_bandwidth(source: Tensor, calls: int, timings: int) -> float:
    """Bytes read and written in a second. `source` should be far larger than any cache."""
    copy = torch.empty_like(source)
    copies = [lambda: copy.copy_(source)] * calls
    return 2 * source.nbytes / seconds_each(copies, source.device, timings, "reference")


def verdict(share: float, target: float | None) -> str:
    """The end of a table's line."""
    return f"  {'meets' if share >= target else 'misses'} {target:.0%}" if target else ""
