"""A run's results as a record, from which each kernel's evidence is derived."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from ...accelerated.triton.kernels import INTERPRETER
from ...ops.catalog import describe
from ...registry import Kernel, warn_once
from ...registry.evidence import Run, save_runs
from ...registry.sources import source_hash
from .runner import Result, device_for, emulated
from .suite import Extent


def record(path: Path, results: Iterable[Result], extent: Extent, emulator: str | None) -> None:
    counts: dict[Kernel, Counter[str]] = defaultdict(Counter)
    for result in results:
        if result.status in ("passed", "failed"):
            counts[result.kernel][result.status] += 1
    save_runs(path, [run for k, own in counts.items() for run in _runs(k, own, extent, emulator)])


def _runs(kernel: Kernel, own: Counter[str], extent: Extent, emulator: str | None) -> Iterator[Run]:
    if not kernel.sources:
        warn_once(f"{kernel.name} is not recorded, as it declares no sources")
        return
    sources, device = source_hash(kernel.sources, kernel.limits), describe(device_for(kernel)).name
    emulator = emulator or ("Triton's interpreter" if emulated(kernel) else None)
    for name in (kernel.backend, INTERPRETER) if kernel.name == INTERPRETER else (kernel.name,):
        id = f"{kernel.op}/{name}"
        yield Run(id, sources, device, emulator, extent, own["passed"], own["failed"])
