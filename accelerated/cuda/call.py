"""Kernel launches: checked and bound once, then replayed or captured in a graph."""

import contextlib
import ctypes
from collections.abc import Iterator
from typing import Any

import torch

from ...registry import UnsupportedError
from ..cpu import abi
from . import build, library

_HEADER = abi.read_header(build.SOURCES / "abi.h")
CONSTANTS = abi.constants(_HEADER)
_STRUCTS = abi.structs(_HEADER, abi.STRUCTS)


class Launch:
    """An entry point with its arguments. It keeps the tensors that they point to alive.

    It runs on the stream that is current when it is called, and neither allocates nor waits.
    """

    def __init__(self, op: str, struct: str, device: torch.device, **fields: Any) -> None:
        loaded = library.installed()
        if loaded.dll is None:
            raise UnsupportedError(f"{op} cannot run on CUDA: {loaded.missing}")
        self._op, self._device, self._kept = op, device, fields
        self._arguments = abi.filled(_STRUCTS[struct], fields)
        self._function = getattr(loaded.dll, f"vk_cuda_{op}")
        self._function.argtypes = (ctypes.c_void_p, ctypes.c_void_p)
        self._describe_error = loaded.dll.vk_cuda_error
        self._describe_error.restype = ctypes.c_char_p

    def __call__(self) -> None:
        with current_stream(self._device) as stream:
            status = self._function(ctypes.addressof(self._arguments), stream)
        if status:
            raise RuntimeError(
                f"{self._op} did not launch: {self._describe_error(status).decode()}"
            )


@contextlib.contextmanager
def current_stream(device: torch.device) -> Iterator[int]:
    """Makes `device` the current one, as a launch on its stream requires."""
    with torch.cuda.device(device):
        yield torch.cuda.current_stream().cuda_stream
