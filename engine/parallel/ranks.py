"""What the ranks say to each other, over torch.distributed."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...registry.errors import RankError
from ...registry.forks import after_fork
from . import gloo
from .gloo import dist
from .place import Place
from .pulse import Pulse
from .workers import Workers

_STOP = 0
_PARTING_SECONDS = 2


class Ranks:
    """Every rank makes the same calls in the same order. After a failure, all of them raise."""

    def __init__(
        self, store: Any, place: Place, device: torch.device, workers: Workers | None = None
    ) -> None:
        self.place, self._workers = place, workers
        #: Frees the CUDA graphs that hold our sums. NCCL cannot end while one of them lives.
        self.free_graphs: Callable[[], None] | None = None
        self._failure: str | None = None
        self._closed = False
        self._host = gloo.connect(
            store, "gloo", place.rank, place.ranks, loopback=not place.launched
        )
        self._nccl: Any = None
        if device.type == "cuda":
            self._nccl = dist.ProcessGroupNCCL(
                dist.PrefixStore("nccl", store), place.rank, place.ranks
            )
        # NCCL would wait for a lost rank on the GPU, where nothing else can reach it.
        self.pulse = Pulse(store, place, self._nccl.abort if self._nccl else lambda: None)
        after_fork(self, Ranks._leave_to_parent)

    def sum(self, x: Tensor) -> None:
        """In place. On the CPU it is taken in the ranks' order, whatever the shape of `x`."""
        if x.is_cuda:
            with self._talking():
                self._nccl.allreduce([x]).wait()  # only the stream waits
            return
        first, *others = self.gather(x)
        total = first.float()
        for other in others:
            total += other
        x.copy_(total)

    def gather(self, x: Tensor) -> list[Tensor]:
        """Every rank's `x`, which all have one shape."""
        parts = [torch.empty_like(x) for _ in range(self.place.ranks)]
        if x.is_cuda:
            with self._talking():
                self._nccl.allgather([parts], [x]).wait()
        else:
            self._on_host(gloo.allgather, parts, x)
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
        self._on_host(gloo.barrier)

    def check(self) -> None:
        """Raises if a rank is known to be gone."""
        if not self._failure and (why := self._why_lost()):
            self.fail(why)
        if self._failure:
            raise self._error()

    def fail(self, why: str) -> None:
        """The ranks are out of step for good."""
        if self._failure:
            return
        self._failure = why
        if self._workers:
            self._workers.stop(patience=0)
        else:  # a rank that we cannot kill may never answer what it was last asked
            gloo.abandon(self._host)

    def close(self) -> None:
        """Ends this rank's part. Rank 0 lets the others go."""
        if self._closed:
            return
        self._closed = self.pulse.hurry = True
        if not self.place.rank:
            with suppress(RankError):
                self._broadcast(torch.tensor([_STOP], device="cpu"))
        if self.free_graphs:
            self.free_graphs()
        if self._nccl and not self.pulse.failure:  # or the pulse has aborted it
            (self._nccl.abort if self._failure else self._nccl.shutdown)()
        self.pulse.close(0 if self._failure else _PARTING_SECONDS)
        self._failure = self._failure or "the ranks have been stopped"
        if self._workers:
            self._workers.stop()

    def _leave_to_parent(self) -> None:
        """A forked child shares the parent's connections, and must neither use nor close them."""
        self._failure, self._closed = "the ranks belong to the process that forked this one", True
        for group in (self._host, self._nccl, *(link.group for link in self.pulse.links)):
            gloo.abandon(group)

    def _why_lost(self) -> str | None:
        lost = self.pulse.failure
        patience = _PARTING_SECONDS if lost and not self.pulse.silent else 0
        return (self._workers and self._workers.why_ended(patience)) or lost

    def _broadcast(self, x: Tensor) -> Tensor:
        self._on_host(gloo.broadcast, x)
        return x

    def _on_host(self, start: Callable[..., Any], *arguments: object) -> None:
        with self._talking():
            work = start(self._host, *arguments)
            while not gloo.ends_soon(work):
                self.check()

    @contextmanager
    def _talking(self) -> Iterator[None]:
        if self._failure:
            self.check()
        try:
            yield
        except RuntimeError as error:
            if not self._failure:
                why = self._workers and self._workers.why_ended(_PARTING_SECONDS)
                self.fail(why or f"rank {self.place.rank} lost another rank ({error})")
            raise self._error() from error

    def _error(self) -> RankError:
        return RankError(f"{self._failure}; the model must be loaded again")
