"""Kernel launches: checked and bound once, then replayed or captured in a graph."""

import contextlib
import ctypes
from collections.abc import Iterator
from typing import Any

import torch

from ..native import build
from ..native.call import BoundCall


class Launch(BoundCall):
    """Runs on the stream that is current when it is called, and neither allocates nor waits."""

    def __init__(self, op: str, struct: str, device: torch.device, **fields: Any) -> None:
        super().__init__(build.CUDA, f"vk_cuda_{op}", struct, fields)
        self._device = device

    def __call__(self) -> None:
        with current_stream(self._device) as stream:
            status = self._function(self._pointer, stream)
        if status:
            self._dll.vk_cuda_error.restype = ctypes.c_char_p
            why = self._dll.vk_cuda_error(status).decode()
            raise RuntimeError(f"{self._symbol} did not launch: {why}")


@contextlib.contextmanager
def current_stream(device: torch.device) -> Iterator[int]:
    """Makes `device` the current one, as a launch on its stream requires."""
    with torch.cuda.device(device):
        yield torch.cuda.current_stream().cuda_stream
