"""Calls of the C++ kernels, alone or joined in a replay."""

import ctypes
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import Any

import torch

from ...registry import thread_count
from ..native import build
from ..native.abi import CONSTANTS
from ..native.call import BoundCall


class Call(BoundCall):
    def __init__(self, symbol: str, struct: str, **fields: Any) -> None:
        super().__init__(build.CPU, symbol, struct, fields)

    def __call__(self) -> None:
        if status := self._function(self._pointer, thread_count()):
            raise self.failure(status)

    @property
    def addresses(self) -> tuple[int | None, int]:
        return ctypes.cast(self._function, ctypes.c_void_p).value, self._pointer

    def failure(self, status: int) -> Exception:
        if status == CONSTANTS["kNoMemory"]:
            return MemoryError(f"{self._symbol} could not allocate its scratch memory")
        return ValueError(f"{self._symbol} was given an index or a length out of range")


class Replay(Call):
    """Several calls in one, so that Python has no part in what lies between them."""

    def __init__(self, calls: Sequence[Call]) -> None:
        self._calls, self._reached = calls, torch.zeros(1, dtype=torch.int64, device="cpu")
        table = self._reached.new_tensor([call.addresses for call in calls])
        fields = {"calls": table, "reached": self._reached, "count": len(calls)}
        super().__init__("vk_replay", "ReplayArgs", **fields)

    def failure(self, status: int) -> Exception:
        return self._calls[int(self._reached)].failure(status)


def joined(calls: Iterable[Any]) -> list[Callable[[], object]]:
    """The same work, with each run of native calls made one."""
    runs = groupby(calls, key=lambda call: isinstance(call, Call))
    return [call for native, run in runs for call in ([Replay(list(run))] if native else run)]


class Native:
    """The base of every C++ kernel. A subclass binds `vk_<tier>_<entry>`."""

    #: By default, the op's name.
    entry = ""

    def __init__(self, spec: Any, device: torch.device, tier: str) -> None:
        self.spec = spec
        self.tier = tier

    def call(self, struct: str, **fields: Any) -> Call:
        return Call(f"vk_{self.tier}_{self.entry or self.spec.op}", struct, **fields)
