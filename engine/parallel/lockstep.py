"""A runner whose every call on rank 0 is repeated by the other ranks."""

import signal
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from torch import Tensor

from ...accelerated.cuda.capture import Capturer
from ..runtime.inputs import Extent
from ..runtime.runner import Runner
from .pulse import Pulse
from .ranks import Ranks

_FORWARD, _LOGITS = 1, 2
_HEADER = 1 + len(Extent._fields)


class LockstepRunner(Runner):
    @property
    def ranks(self) -> Ranks:
        assert self.decoder.ranks
        return self.decoder.ranks

    def capture(self, capturer: Capturer) -> None:
        self.ranks.free_graphs = self.graphs.clear
        super().capture(capturer)

    def take_part(self) -> None:
        """Rank 0 returns. The others serve it until its runner is dropped, and then exit."""
        if self.ranks.place.rank:
            if threading.current_thread() is threading.main_thread():
                # torchrun and systemd signal every rank, and rank 0 may have requests to finish.
                for number in (signal.SIGTERM, signal.SIGINT):
                    signal.signal(number, signal.SIG_IGN)
            self._follow()
            self.ranks.close()
            sys.exit()
        weakref.finalize(self, self.ranks.close)

    def _follow(self) -> None:
        while (message := self.ranks.receive()) is not None:
            if message[0] == _LOGITS:
                super().logits(message[1:].tolist())
            elif message[0] == _FORWARD:
                extent = Extent(*message[1:_HEADER].tolist())
                self.inputs.unpack(extent, message[_HEADER:])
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

    def hurry(self) -> None:
        self.ranks.pulse.hurry = True

    @contextmanager
    def _in_step(self) -> Iterator[None]:
        with _interrupts_deferred(self.ranks.pulse):
            try:
                yield
            except BaseException as error:
                self.ranks.fail(f"rank 0 left a step with {type(error).__name__}")
                raise


@contextmanager
def _interrupts_deferred(pulse: Pulse) -> Iterator[None]:
    """The first Ctrl-C waits for the end of the call, so that the model survives it.

    It does not wait long for a rank that is silent.
    """
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return

    def defer(number: int, frame: object) -> None:
        pulse.hurry = True
        signal.signal(signal.SIGINT, handler)

    signal.signal(signal.SIGINT, defer)
    try:
        yield
    finally:
        if signal.signal(signal.SIGINT, handler) is not defer:
            pulse.hurry = False
            signal.raise_signal(signal.SIGINT)
