"""How many threads the CPU kernels use."""

import contextlib
import ctypes
import functools
import os
from collections.abc import Iterator

import torch

from .cgroup import cpu_quota

_OMP_PAUSE_SOFT = 1
_forced: list[int] = []


def thread_count() -> int:
    """torch's thread count, held to the process's affinity and its container's CPU quota."""
    return _forced[-1] if _forced else min(torch.get_num_threads(), _host_limit())


@contextlib.contextmanager
def forced_threads(count: int) -> Iterator[None]:
    """Sets `thread_count()` whatever the host has, so that any machine can check invariance."""
    _forced.append(count)
    try:
        yield
    finally:
        _forced.pop()


def thread_limit(cpus: int, quota: float | None) -> int:
    """Rounds a quota down: one throttled thread would stall the others at every barrier."""
    return cpus if quota is None else max(1, min(cpus, int(quota)))


@functools.cache
def _host_limit() -> int:
    # OpenMP pins the main thread when it is told to bind, so the affinity then reads as one CPU.
    asked = any(map(os.environ.get, ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY")))
    bound = asked and os.environ.get("OMP_PROC_BIND", "").lower() != "false"
    if bound or not hasattr(os, "sched_getaffinity"):
        return thread_limit(os.cpu_count() or 1, cpu_quota())
    return thread_limit(len(os.sched_getaffinity(0)), cpu_quota())


def _dismiss_team() -> None:
    """A forked child would wait for ever for the OpenMP threads that it did not inherit.

    So the forking thread lets its team go, and parent and child each start one when they need it.
    """
    ctypes.CDLL(torch._C.__file__).omp_pause_resource_all(_OMP_PAUSE_SOFT)


os.register_at_fork(before=_dismiss_team)
