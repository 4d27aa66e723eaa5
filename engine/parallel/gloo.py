"""Process groups on the host. They are our own, so a program's default group is left alone."""

import contextlib
import ctypes
from datetime import timedelta
from typing import Any

from torch import Tensor, distributed
from torch._C import _distributed_c10d

dist: Any = distributed  # its names are defined at run time

_CONNECTING = timedelta(seconds=60)
#: A rank may wait for any time for the next request. `Pulse` finds one that will never answer.
_FOREVER = timedelta(days=3650)
_SLICE = timedelta(seconds=0.2)


def connect(store: Any, name: str, rank: int, ranks: int, *, loopback: bool) -> Any:
    """Our own workers keep to `loopback`: they need no port that another machine can reach."""
    gloo, store = dist.ProcessGroupGloo, dist.PrefixStore(name, store)
    if not loopback:
        return gloo(store, rank, ranks, _CONNECTING)
    options = gloo._Options()
    options._devices, options._timeout = [gloo.create_device(hostname="127.0.0.1")], _CONNECTING
    return gloo(store, rank, ranks, options)


def barrier(group: Any) -> Any:
    return group.barrier(_patient(_distributed_c10d.BarrierOptions()))


def broadcast(group: Any, x: Tensor) -> Any:
    return group.broadcast([x], _patient(dist.BroadcastOptions()))


def allgather(group: Any, parts: list[Tensor], x: Tensor) -> Any:
    return group.allgather([parts], [x], _patient(_distributed_c10d.AllgatherOptions()))


def ends_soon(work: Any) -> bool:
    """Waits a little, as no signal handler runs meanwhile. Raises if the work has failed."""
    with contextlib.suppress(RuntimeError):  # a wait that runs out leaves the work running
        return bool(work.wait(_SLICE))
    return bool(work.is_completed() and work.wait())


def abandon(group: object) -> None:
    """Keeps it from ever being destroyed, which waits for its threads and all that they await."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(group))


def _patient(options: Any) -> Any:
    options.timeout = _FOREVER
    return options
