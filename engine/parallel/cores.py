"""Gives each of a machine's ranks its own cores."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

_CPUS = Path("/sys/devices/system/cpu")


class Allowance(NamedTuple):
    #: None where the system does not let them be chosen.
    cpus: set[int] | None
    threads: int


#: What the process had at first, and then each confinement in force. They may end in any order.
_allowances: dict[object, Allowance] = {}


def unconfined() -> Allowance:
    """What this process has when no split model holds it to less."""
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
    return _allowances.get(None, Allowance(cpus, torch.get_num_threads()))


def core_sets(ranks: int) -> list[set[int]] | None:
    """Equal sets of neighbouring CPUs. None if there are too few, or they cannot be chosen."""
    allowed = unconfined().cpus or ()
    cpus, each = sorted(allowed, key=_neighbourhood), len(allowed) // ranks
    return [set(cpus[rank * each :][:each]) for rank in range(ranks)] if each else None


def confine(cpus: set[int] | None, threads: int) -> Callable[[], None]:
    """Holds this process to some CPUs and threads, and returns the call that undoes it."""
    key, whole = object(), unconfined()
    _allowances.update({None: whole, key: Allowance(cpus or whole.cpus, threads)})
    _apply_the_latest()

    def release() -> None:
        del _allowances[key]
        _apply_the_latest()
        if len(_allowances) == 1:
            _allowances.clear()

    return release


def _apply_the_latest() -> None:
    *_, (cpus, threads) = _allowances.values()
    torch.set_num_threads(threads)
    for thread in psutil.Process().threads() if cpus else ():
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(thread.id, cpus or ())


def _neighbourhood(cpu: int) -> tuple[list[str], int, int]:
    """Keeps a NUMA node's CPUs together, and those of one core."""
    folder = _CPUS / f"cpu{cpu}"
    siblings = folder / "topology/thread_siblings"
    core = int(siblings.read_text().replace(",", ""), 16) if siblings.exists() else 0
    return [node.name for node in folder.glob("node*")], core, cpu
