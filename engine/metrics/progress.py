"""A progress bar that shares nothing with any other."""

import shutil
import sys
import time
from typing import Self

from tqdm import tqdm

_REDRAW_SECONDS = 0.1


class Progress:
    """tqdm's line on stderr, as a context manager.

    A `tqdm` object, even a disabled one, takes a lock that all of them share. Ctrl-C or a fork can
    leave that held, and every other thread's next bar then waits for ever. This takes no lock.

    `shown=None` shows it only on a terminal. Nothing is drawn for the first `delay` seconds.
    """

    def __init__(
        self,
        label: str,
        total: int,
        unit: str,
        *,
        shown: bool | None = None,
        delay: float = 0,
        unit_scale: bool = False,
    ) -> None:
        self._label, self._total, self._unit, self._unit_scale = label, total, unit, unit_scale
        self._shown = sys.stderr is not None and (sys.stderr.isatty() if shown is None else shown)
        self._started = time.monotonic()
        self._next_draw = self._started + delay
        self._done = self._drawn_width = 0

    def __enter__(self) -> Self:
        self.update(0)
        return self

    def __exit__(self, *_: object) -> None:
        if self._drawn_width:
            self._draw(end="\n")

    def update(self, count: int = 1) -> None:
        """Adds `count` to what is done."""
        self._done += count
        if self._shown and (now := time.monotonic()) >= self._next_draw:
            self._next_draw = now + _REDRAW_SECONDS
            self._draw()

    def _draw(self, end: str = "") -> None:
        line = tqdm.format_meter(
            self._done,
            self._total,
            time.monotonic() - self._started,
            ncols=shutil.get_terminal_size().columns - 1,
            prefix=self._label,
            ascii=(getattr(sys.stderr, "encoding", None) or "").lower() != "utf-8",
            unit=f" {self._unit}",
            unit_scale=self._unit_scale,
        )
        print(f"\r{line:{self._drawn_width}}", end=end, file=sys.stderr, flush=True)
        self._drawn_width = len(line)
