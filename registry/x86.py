"""What CPUID and XCR0 say that an x86 process may use."""

import struct
from collections.abc import Callable

from .device import Device

Cpuid = Callable[[int, int], tuple[int, ...]]

EAX, EBX, ECX, EDX = range(4)
_STATE_BITS = {"AVX": 0x6, "AVX-512": 0xE6, "AMX": 0x60000}
_BRAND_LEAVES = range(0x80000002, 0x80000005)

# feature: (leaf, subleaf, register, bit, the register state that the system must save)
FEATURES = {
    "fma": (1, 0, ECX, 12, "AVX"),
    "f16c": (1, 0, ECX, 29, "AVX"),
    "avx2": (7, 0, EBX, 5, "AVX"),
    "avx_vnni": (7, 1, EAX, 4, "AVX"),
    "avx512f": (7, 0, EBX, 16, "AVX-512"),
    "avx512dq": (7, 0, EBX, 17, "AVX-512"),
    "avx512bw": (7, 0, EBX, 30, "AVX-512"),
    "avx512vl": (7, 0, EBX, 31, "AVX-512"),
    "avx512_vnni": (7, 0, ECX, 11, "AVX-512"),
    "avx512_bf16": (7, 1, EAX, 5, "AVX-512"),
    "amx_bf16": (7, 0, EDX, 22, "AMX"),
    "amx_tile": (7, 0, EDX, 24, "AMX"),
    "amx_int8": (7, 0, EDX, 25, "AMX"),
    "amx_fp16": (7, 1, EAX, 21, "AMX"),
}


def describe_x86(cpuid: Cpuid, xcr0: int, request_amx: Callable[[], bool]) -> Device:
    """Describes a CPU. `request_amx` asks for tile permission, and only if AMX is there."""
    features, blocked = set(), {}
    for name, (leaf, subleaf, register, bit, state) in FEATURES.items():
        if not cpuid(leaf, subleaf)[register] >> bit & 1:
            continue
        if xcr0 & _STATE_BITS[state] != _STATE_BITS[state]:
            blocked[name] = f"the operating system has not enabled {state} state (XCR0={xcr0:#x})"
        elif state == "AMX" and not request_amx():
            blocked[name] = "the operating system denied this process permission to use AMX"
        else:
            features.add(name)
    brand = b"".join(struct.pack("<4I", *cpuid(leaf, 0)) for leaf in _BRAND_LEAVES)
    return Device("cpu", brand.decode("latin-1").strip("\0 "), frozenset(features), blocked)
