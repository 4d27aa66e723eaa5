"""How many threads the CPU kernels use."""

import contextlib
import ctypes
import functools
import os
import threading
from collections.abc import Iterator

import torch

from .cgroup import cpu_quota

#: Has the functions of the OpenMP runtime that torch was built with.
OPENMP = ctypes.CDLL(torch._C.__file__)
_OMP_PAUSE_SOFT = 1
_forced: list[int] = []


class _Taken(threading.local):
    count = 0


_taken = _Taken()


def thread_count() -> int:
    """torch's thread count, held to the process's affinity and its container's CPU quota."""
    return _forced[-1] if _forced else _taken.count or min(torch.get_num_threads(), _host_limit())


@contextlib.contextmanager
def taken_from_torch() -> Iterator[None]:
    """torch runs this thread's operations alone, while `thread_count()` stays as it is."""
    before = torch.get_num_threads(), _taken.count
    try:
        _taken.count = thread_count()
        OPENMP.omp_set_num_threads(1)  # torch.set_num_threads would change every thread's
        yield
    finally:
        OPENMP.omp_set_num_threads(before[0])
        _taken.count = before[1]


@contextlib.contextmanager
def forced_threads(count: int) -> Iterator[None]:
    """Sets `thread_count()` whatever the host has, so that any machine can check invariance."""
    _forced.append(count)
    try:
        yield
    finally:
        _forced.pop()


def thread_limit(cpus: int, quota: float | None) -> int:
    """Rounds a quota down: one throttled thread would hold up the others."""
    return cpus if quota is None else max(1, min(cpus, int(quota)))


def threads_are_bound() -> bool:
    """OpenMP then pins the main thread too, whose affinity reads as one CPU."""
    asked = any(map(os.environ.get, ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY")))
    return asked and os.environ.get("OMP_PROC_BIND", "").lower() != "false"


@functools.cache
def _host_limit() -> int:
    if threads_are_bound() or not hasattr(os, "sched_getaffinity"):
        return thread_limit(os.cpu_count() or 1, cpu_quota())
    return thread_limit(len(os.sched_getaffinity(0)), cpu_quota())


def _dismiss_team() -> None:
    """A forked child would wait for ever for the OpenMP threads that it did not inherit.

    So the forking thread lets its team go, and parent and child each start one when they need it.
    """
    OPENMP.omp_pause_resource_all(_OMP_PAUSE_SOFT)


os.register_at_fork(before=_dismiss_team)
