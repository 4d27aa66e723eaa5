"""What the ranks say to each other, over torch.distributed.

The groups are this object's own, so a program's default process group is left alone.
"""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, distributed

from ...registry.errors import RankError
from .place import Place
from .workers import Workers

dist: Any = distributed  # its names are defined at run time

_CONNECTING = timedelta(seconds=60)
#: A rank may wait for any time for the next request. One that dies closes its connections.
_FOREVER = timedelta(days=3650)
_STOP = 0


class Ranks:
    """Every rank makes the same calls in the same order. After a failure, all of them raise."""

    def __init__(
        self, store: Any, place: Place, device: torch.device, workers: Workers | None = None
    ) -> None:
        self.place, self._workers = place, workers
        self._failure: str | None = None
        self._host = self._device = _gloo(dist.PrefixStore("gloo", store), place)
        if device.type == "cuda":
            self._device = dist.ProcessGroupNCCL(
                dist.PrefixStore("nccl", store), place.rank, place.ranks
            )
            if workers:  # NCCL would wait for a dead rank
                workers.when_one_ends(self._device.abort)

    def sum(self, x: Tensor) -> None:
        """In place. On the CPU it is taken in the ranks' order, whatever the shape of `x`."""
        if x.is_cuda:
            return self._wait(lambda: self._device.allreduce([x]))
        first, *others = self.gather(x)
        total = first.float()
        for other in others:
            total += other
        x.copy_(total)

    def gather(self, x: Tensor) -> list[Tensor]:
        """Every rank's `x`, which all have one shape."""
        parts = [torch.empty_like(x) for _ in range(self.place.ranks)]
        options = _patient(torch._C._distributed_c10d.AllgatherOptions())
        self._wait(lambda: self._device.allgather([parts], [x], options))
        return parts

    def send(self, message: Sequence[int] | NDArray[np.int64]) -> None:
        """From rank 0 to the others. It must not be empty."""
        self._broadcast(torch.tensor([len(message)], device="cpu"))
        self._broadcast(torch.as_tensor(message, device="cpu"))

    def receive(self) -> NDArray[np.int64] | None:
        """Rank 0's next message, or None once it has closed."""
        length = int(self._broadcast(torch.zeros(1, dtype=torch.int64, device="cpu")))
        if length == _STOP:
            return None
        return self._broadcast(torch.empty(length, dtype=torch.int64, device="cpu")).numpy()

    def wait_for_all(self) -> None:
        self._wait(
            lambda: self._host.barrier(_patient(torch._C._distributed_c10d.BarrierOptions()))
        )

    def check(self) -> None:
        """Raises if a rank is known to be gone."""
        if not self._failure and self._workers and (why := self._workers.why_ended()):
            self.fail(why)
        if self._failure:
            raise RankError(f"{self._failure}; the model must be loaded again")

    def fail(self, why: str) -> None:
        """The ranks are out of step for good."""
        self._failure = self._failure or why
        if self._workers:
            self._workers.stop(patience=0)

    def close(self) -> None:
        """Rank 0 lets the others go."""
        try:
            self._broadcast(torch.tensor([_STOP], device="cpu"))
        except RankError:
            return
        self._failure = "the ranks have been stopped"
        if self._workers:
            self._workers.stop()

    def _broadcast(self, x: Tensor) -> Tensor:
        self._wait(lambda: self._host.broadcast([x], _patient(dist.BroadcastOptions())))
        return x

    def _wait(self, start: Callable[[], Any]) -> None:
        if self._failure:
            self.check()
        try:
            start().wait()
        except RuntimeError as error:
            why = self._workers and self._workers.why_ended(patience=2)
            self.fail(why or f"rank {self.place.rank} lost another rank ({error})")
            self.check()


def _gloo(store: Any, place: Place) -> Any:
    gloo = dist.ProcessGroupGloo
    if place.launched:
        return gloo(store, place.rank, place.ranks, _CONNECTING)
    options = gloo._Options()  # our own workers need no port that another machine can reach
    options._devices, options._timeout = [gloo.create_device(hostname="127.0.0.1")], _CONNECTING
    return gloo(store, place.rank, place.ranks, options)


def _patient(options: Any) -> Any:
    options.timeout = _FOREVER
    return options
