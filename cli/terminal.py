"""Text from a model or its files must not be able to command a terminal."""

import logging
import os
import sys
from typing import TextIO

_CONTROLS = {*range(0x20), *range(0x7F, 0xA0)} - set(b"\n\t")
_ESCAPED = {code: f"\\x{code:02x}" for code in _CONTROLS}
_DIM, _UNDIM = "\x1b[2m", "\x1b[22m"


def harmless(text: str, stream: TextIO) -> str:
    """With its control characters spelled out, if `stream` is a terminal."""
    return text.translate(_ESCAPED) if stream.isatty() else text


def remark(text: str, end: str = "\n") -> None:
    """Prints on stderr what is not the answer. A terminal shows it dimmed."""
    text = harmless(text, sys.stderr)
    if sys.stderr.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb":
        text = f"{_DIM}{text}{_UNDIM}"
    print(text, end=end, file=sys.stderr, flush=True)


def complain(message: str) -> None:
    print(harmless(f"verikern: {message}", sys.stderr), file=sys.stderr)


class HarmlessFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return harmless(super().format(record), sys.stderr)
