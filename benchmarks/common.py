"""What the scripts share: their usual flags, timers, and the Markdown tables that they print."""

import argparse
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from verikern.engine.planning.defaults import DEFAULT_MODEL

COMMAND = str(Path(sys.executable).with_name("verikern"))


def model_parser(description: str | None, quantization: bool = False) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    if quantization:
        parser.add_argument("--quantization")
    return parser


def seconds_of(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def time_calls(kind: type, method: str) -> list[float]:
    """From now on, the seconds of each call of that method are appended to the list."""
    seconds: list[float] = []
    untimed = getattr(kind, method)

    def timed(self: object) -> Any:
        start = time.perf_counter()
        result = untimed(self)
        seconds.append(time.perf_counter() - start)
        return result

    setattr(kind, method, timed)
    return seconds


def table_head(*titles: str) -> str:
    return f"{table_row(*titles)}\n{'|---' * len(titles)}|"


def table_row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"
