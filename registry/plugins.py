"""Backends from other packages: each is an entry point that names a sequence of `Kernel`s."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import get_args

from .kernel import BACKENDS, Evidence, Kernel, Limit

GROUP = "verikern.backends"


@dataclass(frozen=True)
class Plugins:
    kernels: tuple[Kernel, ...]
    #: Why each broken plug-in is unavailable, by its name or, if that is taken, by its object.
    errors: Mapping[str, str]


@functools.cache
def installed() -> tuple[EntryPoint, ...]:
    """Finding them imports nothing."""
    return tuple(sorted(entry_points(group=GROUP), key=lambda entry: (entry.name, entry.value)))


def backends() -> dict[str, tuple[str, ...]]:
    """`BACKENDS`, after the plug-ins. Any of ours stands in for the ops that a plug-in lacks."""
    names = [entry.name for entry in installed() if entry.name not in ("auto", *BACKENDS)]
    return dict.fromkeys(names, tuple(BACKENDS)) | BACKENDS


def load(ours: Sequence[Kernel]) -> Plugins:
    kernels: list[Kernel] = []
    errors, taken = {}, {"auto", *BACKENDS, *(kernel.name for kernel in ours)}
    for entry in installed():
        if entry.name in taken:
            errors[entry.value] = f"the name {entry.name!r} is taken"
            continue
        taken.add(entry.name)
        try:
            kernels += _checked(entry.load(), entry.name, [*ours, *kernels])
        except (Exception, SystemExit) as error:  # whatever it did, the other backends still work
            errors[entry.name] = f"loading {entry.value} failed: {type(error).__name__}: {error}"
    return Plugins(tuple(kernels), errors)


def _checked(offered: object, backend: str, others: Sequence[Kernel]) -> Sequence[Kernel]:
    kernels = offered if isinstance(offered, list | tuple) else ()
    if not kernels or not all(isinstance(kernel, Kernel) for kernel in kernels):
        raise TypeError("it must be a list or a tuple of one or more verikern.Kernel")
    for kernel in kernels:
        if kernel.op not in {other.op for other in others}:
            raise ValueError(f"there is no op {kernel.op!r}")
        if kernel.backend != backend:
            raise ValueError(f"the backend of {kernel.id} must be {backend!r}, as the entry point")
        if kernel.name in {k.name for k in others} or sum(k.id == kernel.id for k in kernels) > 1:
            raise ValueError(f"the name of {kernel.id} is taken")
        if not isinstance(kernel.evidence, Path) and kernel.evidence not in get_args(Evidence):
            words = ", ".join(get_args(Evidence))
            raise ValueError(f"the evidence of {kernel.id} must be a Path, or one of {words}")
        if not all(isinstance(file, Path) and file.is_file() for file in kernel.sources):
            raise ValueError(f"each of the sources of {kernel.id} must be the Path of a file")
        if kernel.device_type not in (None, "cpu", "cuda"):
            raise ValueError(f"the device_type of {kernel.id} must be 'cpu', 'cuda' or None")
        if not all(isinstance(limit, Limit) for limit in kernel.limits):
            raise TypeError(f"each limit of {kernel.id} must be a OneOf, AtMost or MultipleOf")
        if not (callable(kernel.factory) and isinstance(kernel.priority, int)):
            raise TypeError(f"{kernel.id} needs a callable factory and an integer priority")
        hash(kernel)  # raises for a list where a tuple belongs
    return kernels
