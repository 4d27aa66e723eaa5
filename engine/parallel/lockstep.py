"""A runner whose every call on rank 0 is repeated by the other ranks."""

import signal
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from torch import Tensor

from ..inputs import Extent
from ..runner import Runner
from .ranks import Ranks

_FORWARD, _LOGITS, _PING = 1, 2, 3
_PING_SECONDS = 1


class LockstepRunner(Runner):
    _next_ping = 0.0

    @property
    def ranks(self) -> Ranks:
        assert self.decoder.ranks
        return self.decoder.ranks

    def take_part(self) -> None:
        """Rank 0 returns. The others serve it until its runner is dropped, and then exit."""
        if self.ranks.place.rank:
            if self.ranks.place.launched and threading.current_thread() is threading.main_thread():
                # torchrun passes a signal to every rank, and rank 0 may have requests to finish.
                for number in (signal.SIGTERM, signal.SIGINT):
                    signal.signal(number, signal.SIG_IGN)
            self._follow()
            sys.exit()
        weakref.finalize(self, self.ranks.close)

    def _follow(self) -> None:
        while (message := self.ranks.receive()) is not None:
            if message[0] == _LOGITS:
                super().logits(message[1:].tolist())
            elif message[0] == _FORWARD:
                extent = Extent(*message[1:4].tolist())
                self.inputs.unpack(extent, message[4:])
                super().run(extent)

    def run(self, extent: Extent) -> None:
        with self._in_step():
            self.ranks.send(np.concatenate([(_FORWARD, *extent), self.inputs.packed(extent)]))
            super().run(extent)

    def logits(self, rows: list[int]) -> Tensor:
        with self._in_step():
            self.ranks.send([_LOGITS, *rows])
            return super().logits(rows)

    def check(self) -> None:
        self.ranks.check()
        # Ranks that are not our children are found to be gone only by talking to them.
        if self.ranks.place.launched and (now := time.monotonic()) >= self._next_ping:
            self._next_ping = now + _PING_SECONDS
            with self._in_step():
                self.ranks.send([_PING])

    @contextmanager
    def _in_step(self) -> Iterator[None]:
        with _interrupts_deferred():
            try:
                yield
            except BaseException as error:
                self.ranks.fail(f"rank 0 left a step with {type(error).__name__}")
                raise


@contextmanager
def _interrupts_deferred() -> Iterator[None]:
    """The first Ctrl-C waits for the end of the call, so that the model survives it."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return

    def defer(number: int, frame: object) -> None:
        signal.signal(signal.SIGINT, handler)

    signal.signal(signal.SIGINT, defer)
    try:
        yield
    finally:
        interrupted = signal.signal(signal.SIGINT, handler) is not defer
    if interrupted:
        signal.raise_signal(signal.SIGINT)
