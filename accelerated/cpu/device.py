"""Describes this CPU."""

import ctypes
import platform
import sys
from dataclasses import replace

from ...registry import Device
from ...registry.x86 import describe_x86
from ..native import build, library

_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _TILE_DATA = 158, 0x1023, 18


def describe_cpu() -> Device:
    """With what stands in the way of each tier. Without the library, its features are not known."""
    loaded = library.installed(build.CPU)
    if (dll := loaded.dll) is None:
        return Device("cpu", platform.machine(), unavailable=loaded.missing)

    def cpuid(leaf: int, subleaf: int) -> tuple[int, ...]:
        words = (ctypes.c_uint32 * 4)()
        dll.vk_cpuid(ctypes.c_int64(leaf), ctypes.c_int64(subleaf), words)
        return tuple(words)

    device = describe_x86(cpuid, dll.vk_xcr0(), _request_amx)
    return replace(device, name=device.name or platform.machine(), unavailable=loaded.missing)


def _request_amx() -> bool:
    arguments = map(ctypes.c_long, (_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _TILE_DATA))
    return sys.platform == "linux" and not ctypes.CDLL(None).syscall(*arguments)
