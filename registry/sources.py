"""The files that a kernel is made from, and their hash."""

import functools
import hashlib
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

_INCLUDE = re.compile(r'^#include "(.+)"', re.MULTILINE)
_IMPORT = re.compile(r"^ *from (\.+)(\S*) import (\([^)]*|.*)", re.MULTILINE)
_HEX_DIGITS = 16


def with_dependencies(files: Iterable[Path]) -> set[Path]:
    """A header brings those that it includes, and a module those that it imports relatively."""
    found, waiting = set[Path](), list(files)
    while waiting:
        if (file := waiting.pop()) not in found:
            found.add(file)
            waiting += _dependencies(file)
    return found


def source_hash(files: Iterable[Path], limits: object = ()) -> str:
    """Of their contents and their dependencies', wherever they are installed, and of `limits`."""
    digests = sorted(
        hashlib.sha256(file.read_bytes()).digest() for file in with_dependencies(files)
    )
    return hashlib.sha256(b"".join([*digests, repr(limits).encode()])).hexdigest()[:_HEX_DIGITS]


@functools.cache
def _dependencies(file: Path) -> list[Path]:
    return [candidate for candidate in _candidates(file) if candidate.is_file()]


def _candidates(file: Path) -> Iterator[Path]:
    if file.suffix == ".h":
        for name in _INCLUDE.findall(file.read_text(encoding="utf-8")):
            yield from (folder / name for folder in list(file.parents)[:2])
    elif file.suffix == ".py":
        for dots, module, names in _IMPORT.findall(file.read_text(encoding="utf-8")):
            base = file.parents[len(dots) - 1].joinpath(*module.split("."))
            yield base.with_suffix(".py")
            if base != Path(__file__).parent:  # the registry chooses kernels, and computes nothing
                yield base / "__init__.py"
            yield from (base / f"{name}.py" for name in re.findall(r"\w+", names))
