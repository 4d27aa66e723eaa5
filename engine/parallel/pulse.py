"""Tells a rank that is busy from one that is suspended or cut off.

Once a beat, rank 0 meets each other rank at a barrier, on a connection that carries nothing else.
The others queue their barriers far ahead, so gloo's own threads answer whatever Python is doing.
No step and no load has a time limit, then: only silence has.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from . import gloo
from .place import Place

BEAT_SECONDS = 1.0
#: Beats are counted and the clock is not read, so time that rank 0 spends suspended is left out.
SILENT_BEATS = 30
_SILENT_BEATS_IN_A_HURRY = 3
_QUEUED_AHEAD = 600
_POLL_SECONDS = 0.01


class Pulse:
    """Calls `on_failure` once, from a thread of its own."""

    def __init__(self, store: Any, place: Place, on_failure: Callable[[], object]) -> None:
        #: Why another rank is given up for lost, and whether that is for its silence.
        self.failure: str | None = None
        self.silent = False
        #: Whether a user is waiting to get out.
        self.hurry = False
        peers = [0] if place.rank else range(1, place.ranks)
        self.links = [_Link(store, place, peer) for peer in peers]
        self._on_failure, self._closing = on_failure, threading.Event()
        self._thread = threading.Thread(target=self._watch, name="verikern-pulse", daemon=True)
        self._thread.start()

    def close(self, patience: float) -> None:
        self._closing.set()
        if self._thread is not threading.current_thread():  # a finalizer runs on any thread
            self._thread.join()
        deadline = time.monotonic() + patience
        while self.links:
            link = self.links.pop()
            while link.busy() and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
            if link.busy():
                gloo.abandon(link.group)

    def _watch(self) -> None:
        while not self._closing.wait(BEAT_SECONDS):
            if failure := next(filter(None, map(self._beat, self.links)), None):
                self.failure = failure
                self._on_failure()
                return

    def _beat(self, link: "_Link") -> str | None:
        try:
            link.beat()
        except RuntimeError:
            return f"the connection to rank {link.peer} was lost"
        # Rank 0 is waited for: it is the user's program, which may sit in a debugger for hours.
        limit = _SILENT_BEATS_IN_A_HURRY if self.hurry else SILENT_BEATS
        if link.peer == 0 or link.missed < limit:
            return None
        self.silent = True
        return silence(link.peer, link.missed)


def silence(rank: int, beats: int) -> str:
    return f"rank {rank} gave no sign of life for {beats * BEAT_SECONDS:g} s"


class _Link:
    """Between rank 0 and one other."""

    def __init__(self, store: Any, place: Place, peer: int) -> None:
        name, own = f"pulse/{place.rank or peer}", min(place.rank, 1)
        self.group = gloo.connect(store, name, own, 2, loopback=not place.launched)
        self.peer, self.missed = peer, 0
        self._depth = _QUEUED_AHEAD if place.rank else 1
        self._barriers: deque[Any] = deque()
        self.beat()

    def beat(self) -> None:
        self.missed += 1
        while self._barriers and self._barriers[0].is_completed():
            self._barriers.popleft().wait()  # raises if the connection has closed
            self.missed = 0
        while len(self._barriers) < self._depth:
            self._barriers.append(gloo.barrier(self.group))

    def busy(self) -> bool:
        return not all(barrier.is_completed() for barrier in self._barriers)
