"""Describes this CPU."""

import ctypes
import platform
import sys
from dataclasses import replace
from pathlib import Path

from ...registry import Device
from ...registry.arm import describe_arm
from ...registry.x86 import describe_x86
from ..native import build, library

_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _TILE_DATA = 158, 0x1023, 18


def describe_cpu() -> Device:
    """With what stands in the way of each tier. Without the library, its features are not known."""
    loaded = library.installed(build.CPU)
    if (dll := loaded.dll) is None:
        return Device("cpu", platform.machine(), unavailable=loaded.missing)
    device = _describe_arm() if platform.machine() == "aarch64" else _describe_x86(dll)
    return replace(device, name=device.name or platform.machine(), unavailable=loaded.missing)


def _describe_arm() -> Device:
    getauxval = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL(None)))
    return describe_arm(getauxval, Path("/proc/cpuinfo").read_text(encoding="utf-8"))


def _describe_x86(dll: ctypes.CDLL) -> Device:
    def cpuid(leaf: int, subleaf: int) -> tuple[int, ...]:
        words = (ctypes.c_uint32 * 4)()
        dll.vk_cpuid(ctypes.c_int64(leaf), ctypes.c_int64(subleaf), words)
        return tuple(words)

    return describe_x86(cpuid, dll.vk_xcr0(), _request_amx)


def _request_amx() -> bool:
    arguments = map(ctypes.c_long, (_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _TILE_DATA))
    return sys.platform == "linux" and not ctypes.CDLL(None).syscall(*arguments)
