"""The entry point: runs a command, and turns a user's mistake into one short message."""

import io
import logging
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from .arguments import parser
from .garbage import uncollected
from .terminal import HarmlessFormatter, complain

_INTERRUPTED, _BROKEN_PIPE = 130, 141


def main(argv: Sequence[str] | None = None) -> int:
    args = parser().parse_args(argv)
    logger, handler = logging.getLogger("verikern"), logging.StreamHandler()
    handler.setFormatter(HarmlessFormatter())
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a model writes more than every encoding has
    # transformers would otherwise advise on models that it is not running. It runs text encoders.
    if args.command != "image":
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    try:
        return _run(args.command, args)
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return _INTERRUPTED
    finally:
        logger.removeHandler(handler)


def _run(command: str, args: object) -> int:
    with uncollected():
        from ..registry.errors import RankError, UnsupportedError
    try:
        with uncollected():
            module = import_module(f".{command}", __package__)
        module.run(args)
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # for the flush at exit
        return _BROKEN_PIPE
    except (ValueError, UnsupportedError, RankError, OSError, MemoryError) as error:
        complain(f"error: {str(error) or type(error).__name__}")
        return 1
    return 0
