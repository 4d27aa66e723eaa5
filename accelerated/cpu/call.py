"""Native calls: checked and bound once, then replayed."""

import ctypes
from typing import Any

import torch

from ...registry import UnsupportedError, thread_count
from . import abi, library


class Call:
    """An entry point with its arguments. It keeps the tensors that they point to alive."""

    __slots__ = ("_arguments", "_function", "_kept", "_pointer", "_symbol")

    def __init__(self, symbol: str, struct: str, **fields: Any) -> None:
        if (dll := library.installed().dll) is None:
            raise UnsupportedError(f"{symbol} needs the C++ library; `verikern info` says why not")
        self._symbol, self._kept = symbol, fields
        self._arguments = abi.filled(abi.STRUCTS[struct], fields)
        self._pointer = ctypes.addressof(self._arguments)
        self._function = getattr(dll, symbol)
        self._function.argtypes = (ctypes.c_void_p, ctypes.c_int64)

    def __call__(self) -> None:
        if status := self._function(self._pointer, thread_count()):
            if status == abi.CONSTANTS["kNoMemory"]:
                raise MemoryError(f"{self._symbol} could not allocate its scratch memory")
            raise ValueError(f"{self._symbol} was given an index or a length out of range")


class Native:
    """The base of every C++ kernel. A subclass binds `vk_<tier>_<op>`."""

    def __init__(self, spec: Any, device: torch.device, tier: str) -> None:
        self.spec = spec
        self.tier = tier

    def call(self, struct: str, **fields: Any) -> Call:
        return Call(f"vk_{self.tier}_{self.spec.op}", struct, **fields)
