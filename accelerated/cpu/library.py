"""Loads the CPU library, and describes this CPU with it."""

import ctypes
import functools
import json
import platform
import sys
from dataclasses import replace
from pathlib import Path

import torch  # noqa: F401  Loaded first, so that the library shares torch's OpenMP threads.

from ...registry import Device
from ...registry.x86 import describe_x86
from . import build

_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _TILE_DATA = 158, 0x1023, 18


class Library:
    """A built library. `missing` says, by tier, why that tier cannot be used."""

    def __init__(self, folder: Path) -> None:
        self.dll: ctypes.CDLL | None = None
        self.missing: dict[str, str] = {}
        try:
            self.missing = json.loads((folder / build.REPORT).read_text())
            self.dll = load(folder / build.LIBRARY, build.source_hash())
        except (OSError, json.JSONDecodeError) as error:
            self._refuse(f"the C++ library did not load ({error}); reinstall verikern")
            return
        if self.dll is None:
            self._refuse("the C++ library is older than its sources; reinstall verikern")

    def _refuse(self, reason: str) -> None:
        self.missing = {tier.name: reason for tier in build.TIERS} | self.missing

    def describe_cpu(self) -> Device:
        """This CPU. Without the library, its features are not known."""
        if (dll := self.dll) is None:
            return Device("cpu", platform.machine(), unavailable=self.missing)

        def cpuid(leaf: int, subleaf: int) -> tuple[int, ...]:
            words = (ctypes.c_uint32 * 4)()
            dll.vk_cpuid(ctypes.c_int64(leaf), ctypes.c_int64(subleaf), words)
            return tuple(words)

        device = describe_x86(cpuid, dll.vk_xcr0(), _request_amx)
        return replace(device, name=device.name or platform.machine(), unavailable=self.missing)


def load(path: Path, source_hash: str) -> ctypes.CDLL | None:
    """None if it was built from other sources: under ctypes it would corrupt memory."""
    dll = ctypes.CDLL(str(path))
    dll.vk_source_hash.restype = ctypes.c_char_p
    return dll if dll.vk_source_hash().decode() == source_hash else None


@functools.cache
def installed() -> Library:
    return Library(build.IN_PLACE)


def _request_amx() -> bool:
    arguments = map(ctypes.c_long, (_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _TILE_DATA))
    return sys.platform == "linux" and not ctypes.CDLL(None).syscall(*arguments)
