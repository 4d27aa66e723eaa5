"""Gives each of a machine's ranks its own cores."""

import contextlib
import os
from collections.abc import Callable, Iterable
from pathlib import Path

import psutil
import torch

_CPUS = Path("/sys/devices/system/cpu")


def core_sets(ranks: int) -> list[set[int]] | None:
    """Equal sets of neighbouring CPUs. None if there are too few, or they cannot be chosen."""
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
    cpus, each = sorted(allowed, key=_neighbourhood), len(allowed) // ranks
    return [set(cpus[rank * each :][:each]) for rank in range(ranks)] if each else None


def confine(cpus: set[int] | None, threads: int) -> Callable[[], None]:
    """Holds this process to some CPUs and threads, and returns the call that undoes it."""
    before = os.sched_getaffinity(0) if cpus else None, torch.get_num_threads()

    def apply(cpus: Iterable[int] | None, threads: int) -> None:
        torch.set_num_threads(threads)
        for thread in psutil.Process().threads() if cpus else ():
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(thread.id, cpus or ())

    apply(cpus, threads)
    return lambda: apply(*before)


def _neighbourhood(cpu: int) -> tuple[list[str], int, int]:
    """Keeps a NUMA node's CPUs together, and those of one core."""
    folder = _CPUS / f"cpu{cpu}"
    siblings = folder / "topology/thread_siblings"
    core = int(siblings.read_text().replace(",", ""), 16) if siblings.exists() else 0
    return [node.name for node in folder.glob("node*")], core, cpu
