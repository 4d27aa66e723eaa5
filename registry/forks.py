"""What a forked child has to put right: it has its parent's memory, but only one of its threads."""

import functools
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

T = TypeVar("T")

_repairs: WeakKeyDictionary[Any, Callable[[Any], object]] = WeakKeyDictionary()


def after_fork(owner: T, repair: Callable[[T], object]) -> None:
    """For as long as `owner` lives, a forked child begins with `repair(owner)`."""
    _repairs[owner] = repair


def fork_safe_lock() -> threading.Lock:
    """A lock that a forked child finds free. What it guards may have been left half changed."""
    lock = threading.Lock()
    after_fork(lock, _free)
    return lock


def _free(lock: Any) -> None:
    lock._at_fork_reinit()  # as the standard library does for its own


def _repair_all() -> None:
    for owner, repair in list(_repairs.items()):
        repair(owner)
    if sys.version_info < (3, 12):
        _free_cached_properties()


def _free_cached_properties() -> None:
    """Python 3.11 computes one under a lock that all instances of the class share."""
    modules = [m for name, m in sys.modules.items() if name.startswith("verikern.")]
    for owner in (v for module in modules for v in vars(module).values() if isinstance(v, type)):
        for member in vars(owner).values():
            if isinstance(member, functools.cached_property):
                _free(vars(member)["lock"])


os.register_at_fork(after_in_child=_repair_all)
