"""Compiles the CPU library. Run this file to rebuild an editable install.

setup.py loads it by path before anything is installed, so it imports only the standard library.
"""

import hashlib
import json
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

SOURCES = Path(__file__).resolve().parent / "csrc"
IN_PLACE = SOURCES.parent / "lib"
LIBRARY = "libverikern_cpu.so"
REPORT = "build.json"  # {tier: why it was left out}

# Contraction is off because the compiler could fuse one loop and not its twin for another batch
# size, which would break invariance. Kernels ask for each fused multiply-add themselves.
FLAGS = ("-std=c++17", "-O3", "-fopenmp", "-ffp-contract=off", "-fno-math-errno", "-fPIC")
FLAGS_OF_OUR_CODE = ("-fvisibility=hidden", "-Wall", "-Wextra", f"-I{SOURCES}")
# These two passes move a tile's operations apart, until its sums no longer fit in registers.
FLAGS_FOR_GCC = ("-fno-tree-reassoc", "-fno-tree-ter")
# This one has a dot product's sums copied through the stack in each step. FMA loops gain from it.
FLAGS_FOR_GCC_VARIANTS = ("-fno-tree-coalesce-vars",)


class Tier(NamedTuple):
    """One compilation of the tier_*.cpp files."""

    name: str
    header: str
    lanes: int
    #: The CPU features that it needs.
    features: tuple[str, ...] = ()
    defines: tuple[str, ...] = ()
    #: A variant of a tier has only the products that its extra instructions change.
    parts: tuple[str, ...] = ("products", "ops")

    @property
    def flags(self) -> list[str]:
        defines = [f"VK_TIER={self.name}", f"VK_LANES={self.lanes}", *self.defines]
        # isa/amx.h spells out AMX-FP16's one instruction, as GCC 12 has no flag for it.
        enabled = [name for name in self.features if name != "amx_fp16"]
        return [
            f'-DVK_ISA_HEADER="{self.header}"',
            *(f"-D{define}" for define in defines),
            *(f"-m{name.replace('_', '-' if 'amx' in name else '')}" for name in enabled),
        ]


_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
_AMX = (*_AVX512, "avx512_vnni", "amx_tile", "amx_bf16", "amx_int8")
_VARIANT = ("products",)
#: Of two tiers of one backend, the later is preferred.
TIERS = (
    Tier("portable", "isa/portable.h", 4),
    Tier("avx2", "isa/avx2.h", 8, _AVX2),
    Tier("avx512", "isa/avx512.h", 16, _AVX512),
    Tier("avx2_vnni", "isa/avx2.h", 8, (*_AVX2, "avx_vnni"), ("VK_VNNI",), _VARIANT),
    Tier("avx512_vnni", "isa/avx512.h", 16, (*_AVX512, "avx512_vnni"), ("VK_VNNI",), _VARIANT),
    Tier("avx512_bf16", "isa/avx512.h", 16, (*_AVX512, "avx512_bf16"), ("VK_BF16_DOT",), _VARIANT),
    Tier("amx", "isa/amx.h", 16, _AMX, ("VK_AMX", "VK_VNNI"), _VARIANT),
    Tier("amx_fp16", "isa/amx.h", 16, (*_AMX, "amx_fp16"), ("VK_AMX", "VK_AMX_FP16"), _VARIANT),
)

# A compiler may accept a flag whose instructions its assembler does not know.
_PROBE = """
#include <omp.h>
#include <cstring>
int f() { return omp_in_parallel(); }
#ifdef __AMX_TILE__
asm("tilerelease");
#endif
#ifdef __AVXVNNI__
asm("{vex} vpdpbusd %ymm0, %ymm0, %ymm0");
#endif
"""


def source_hash() -> str:
    digest = hashlib.sha256()
    for path in sorted([*SOURCES.rglob("*.h"), *SOURCES.rglob("*.cpp")]):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def build(folder: Path, tiers: Sequence[Tier] = TIERS, flags: Sequence[str] = ()) -> None:
    """Writes the library and its report into `folder`.

    A tier that the toolchain cannot build is left out, with its reason in the report; if all are,
    there is no library. Any other compile error is raised.
    """
    folder.mkdir(parents=True, exist_ok=True)
    (folder / LIBRARY).unlink(missing_ok=True)
    compiler = [*shlex.split(os.environ.get("CXX") or "c++"), *FLAGS, *flags]
    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        left_out = {t.name: why for t in tiers if (why := _obstacle(compiler, t, work))}
        if built := [tier for tier in tiers if tier.name not in left_out]:
            _compile(compiler, built, work, folder / LIBRARY)
    for name, why in left_out.items():
        print(f"verikern: left out the {name} kernels: {why}", file=sys.stderr)
    (folder / REPORT).write_text(json.dumps(left_out, indent=1))


def _obstacle(compiler: list[str], tier: Tier, work: Path) -> str | None:
    """Why the toolchain cannot build even an empty OpenMP library with the tier's flags."""
    remedy = "install g++ or set CXX, then reinstall verikern"
    if not shutil.which(compiler[0]):
        return f"no C++ compiler ({compiler[0]}) was found when verikern was installed; {remedy}"
    if tier.features and platform.machine() != "x86_64":
        return f"it is for x86_64, and verikern was built on {platform.machine()}"
    probe = work / "probe.cpp"
    probe.write_text(_PROBE)
    command = [*compiler, *tier.flags, "-shared", str(probe), "-o", str(work / "probe.so")]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode == 0:
        return None
    lines = result.stderr.replace(f"{work}/", "").splitlines() or ["it failed"]
    complaint = next((line for line in lines if "error" in line.lower()), lines[0])
    return f"the C++ compiler ({compiler[0]}) could not build it ({complaint}); {remedy}"


def _compile(compiler: list[str], tiers: list[Tier], work: Path, library: Path) -> None:
    units = {
        path.stem: [f'-DVK_SOURCE_HASH="{source_hash()}"', str(path)]
        for path in sorted(SOURCES.glob("*.cpp"))
        if not path.stem.startswith("tier_")
    }
    version = subprocess.run([*compiler, "--version"], capture_output=True, check=True).stdout
    is_gcc = b"Free Software Foundation" in version
    flags = [*FLAGS_OF_OUR_CODE, *(FLAGS_FOR_GCC if is_gcc else ())]
    for tier in tiers:
        tuning = FLAGS_FOR_GCC_VARIANTS if is_gcc and tier.parts == _VARIANT else ()
        for part in tier.parts:
            units[f"{tier.name}_{part}"] = [*tier.flags, *tuning, str(SOURCES / f"tier_{part}.cpp")]

    def compile_unit(name: str) -> str:
        target = str(work / f"{name}.o")
        subprocess.run([*compiler, *flags, *units[name], "-c", "-o", target], check=True)
        return target

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(compile_unit, units))
    subprocess.run([*compiler, "-shared", *objects, "-o", str(library)], check=True)


if __name__ == "__main__":
    build(IN_PLACE)
