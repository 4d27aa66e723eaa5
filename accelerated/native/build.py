"""Compiles the native libraries. To rebuild an editable install: `build.py [cpu] [cuda]`.

setup.py loads it by path before anything is installed, so it imports only the standard library.
"""

import hashlib
import json
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ACCELERATED = Path(__file__).resolve().parents[1]
#: That the libraries are for. To cross-compile, set CXX and _PYTHON_HOST_PLATFORM.
MACHINE = sysconfig.get_platform().rpartition("-")[2]


class Recipe(ABC):
    """How one library is compiled into a folder, by default the one that it is loaded from."""

    #: Of the folder that has its sources.
    name: str
    #: What messages call it.
    title: str
    #: What to do about a toolchain that cannot build it.
    remedy: str
    #: The names of its kernels. Those of one name are built or left out together.
    kernels: Sequence[str]

    def __init__(self, folder: Path | None) -> None:
        self.csrc = ACCELERATED / self.name / "csrc"
        self.folder = folder or self.csrc.with_name("lib")
        self.library = self.folder / f"libverikern_{self.name}.so"
        self.report = self.folder / "build.json"  # {kernels' name: why they were left out}

    def build(self) -> None:
        """Writes the library and its report.

        What the toolchain cannot build is left out, with its reason in the report; if all is,
        there is no library. Any other compile error is raised.
        """
        self.folder.mkdir(parents=True, exist_ok=True)
        self.library.unlink(missing_ok=True)
        with tempfile.TemporaryDirectory() as temporary:
            work = Path(temporary)
            left_out = {name: why for name in self.kernels if (why := self._obstacle(name, work))}
            if built := [name for name in self.kernels if name not in left_out]:
                self._compile(built, work, f'-DVK_SOURCE_HASH="{self.source_hash()}"')
        for name, why in left_out.items():
            print(f"verikern: left out the {name} kernels: {why}", file=sys.stderr)
        self.report.write_text(json.dumps(left_out, indent=1))

    def source_hash(self) -> str:
        return hashlib.sha256(b"".join(path.read_bytes() for path in self.sources())).hexdigest()

    @abstractmethod
    def sources(self) -> list[Path]: ...

    @abstractmethod
    def _obstacle(self, name: str, work: Path) -> str | None:
        """Why the toolchain cannot build even an empty library with these kernels' flags."""

    @abstractmethod
    def _compile(self, names: list[str], work: Path, define_hash: str) -> None: ...

    def _probe(self, compiler: list[str], source: Path, text: str) -> str | None:
        """Why `compiler` cannot make a library of `text`."""
        if not shutil.which(compiler[0]):
            absent = f"no {self.title} compiler ({compiler[0]}) was found"
            return f"{absent} when verikern was installed; {self.remedy}"
        source.write_text(text)
        command = [*compiler, "-shared", str(source), "-o", str(source.with_suffix(".so"))]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if result.returncode == 0:
            return None
        lines = result.stderr.replace(f"{source.parent}/", "").splitlines() or ["it failed"]
        complaint = next((s for s in lines if "error" in s.lower() or "fatal" in s), lines[0])
        failed = f"the {self.title} compiler ({compiler[0]}) could not build it"
        return f"{failed} ({complaint.strip()}); {self.remedy}"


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
    def machine(self) -> str | None:
        """None for any."""
        return None if not self.features else "aarch64" if "asimd" in self.features else "x86_64"

    @property
    def flags(self) -> list[str]:
        defines = f'VK_ISA_HEADER="{self.header}"', f"VK_TIER={self.name}", f"VK_LANES={self.lanes}"
        return [*(f"-D{define}" for define in (*defines, *self.defines)), *self._instructions]

    @property
    def _instructions(self) -> list[str]:
        if self.machine == "aarch64":
            # GCC offers the extensions only from Armv8.2 on, as CPUs do.
            extensions = [name.replace("asimddp", "dotprod") for name in self.features[1:]]
            return ["+".join(["-march=armv8.2-a" if extensions else "-march=armv8-a", *extensions])]
        # isa/amx.h spells out AMX-FP16's one instruction, as GCC 12 has no flag for it.
        enabled = [name for name in self.features if name != "amx_fp16"]
        return [f"-m{name.replace('_', '-' if 'amx' in name else '')}" for name in enabled]


_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
_AMX = (*_AVX512, "avx512_vnni", "amx_tile", "amx_bf16", "amx_int8")
_DOT = ("asimd", "asimddp")
_VARIANT = ("products",)
#: Of two tiers of one backend, the later is preferred.
TIERS = (
    Tier("portable", "isa/portable.h", 4),
    Tier("avx2", "isa/avx2.h", 8, _AVX2),
    Tier("avx512", "isa/avx512.h", 16, _AVX512),
    Tier("avx2_vnni", "isa/avx2.h", 8, (*_AVX2, "avx_vnni"), ("VK_BYTE_DOT",), _VARIANT),
    Tier("avx512_vnni", "isa/avx512.h", 16, (*_AVX512, "avx512_vnni"), ("VK_BYTE_DOT",), _VARIANT),
    Tier("avx512_bf16", "isa/avx512.h", 16, (*_AVX512, "avx512_bf16"), ("VK_BF16_DOT",), _VARIANT),
    Tier("amx", "isa/amx.h", 16, _AMX, ("VK_AMX", "VK_BYTE_DOT"), _VARIANT),
    Tier("amx_fp16", "isa/amx.h", 16, (*_AMX, "amx_fp16"), ("VK_AMX", "VK_AMX_FP16"), _VARIANT),
    Tier("neon", "isa/neon.h", 4, ("asimd",)),
    Tier("neon_dot", "isa/neon.h", 4, _DOT, ("VK_BYTE_DOT",), _VARIANT),
    Tier("neon_i8mm", "isa/neon.h", 4, (*_DOT, "i8mm"), ("VK_BYTE_DOT",), _VARIANT),
    Tier("neon_bf16", "isa/neon.h", 4, ("asimd", "bf16"), ("VK_BF16_DOT",), _VARIANT),
)

# A compiler may accept a flag whose instructions its assembler does not know.
_PROBE = """
#include <thread>
unsigned f() { return std::thread::hardware_concurrency(); }
#ifdef __AMX_TILE__
asm("tilerelease");
#endif
#ifdef __AVXVNNI__
asm("{vex} vpdpbusd %ymm0, %ymm0, %ymm0");
#endif
#ifdef __ARM_FEATURE_MATMUL_INT8
asm("usmmla v0.4s, v0.16b, v0.16b");
#endif
#ifdef __ARM_FEATURE_BF16_VECTOR_ARITHMETIC
asm("bfdot v0.4s, v0.8h, v0.8h");
#endif
"""


class CpuRecipe(Recipe):
    name, title = "cpu", "C++"
    remedy = "install g++ or set CXX, then reinstall verikern"

    # Contraction is off because the compiler could fuse one loop and not its twin for another batch
    # size, which would break invariance. Kernels ask for each fused multiply-add themselves.
    FLAGS = ("-std=c++17", "-O3", "-pthread", "-ffp-contract=off", "-fno-math-errno", "-fPIC")
    FOR_OUR_CODE = ("-fvisibility=hidden", "-Wall", "-Wextra")
    # These two passes move a tile's operations apart, until its sums no longer fit in registers.
    FOR_GCC = ("-fno-tree-reassoc", "-fno-tree-ter")
    # This one has a dot product's sums copied through the stack in each step. FMA loops gain by it.
    FOR_GCC_VARIANTS = ("-fno-tree-coalesce-vars",)
    # On Arm, this one loads all of a step's operands first, and so spills the sums.
    FOR_GCC_ON_ARM = ("-fno-schedule-insns",)

    def __init__(
        self, folder: Path | None = None, tiers: Sequence[Tier] = TIERS, flags: Sequence[str] = ()
    ) -> None:
        super().__init__(folder)
        self._tiers = {tier.name: tier for tier in tiers if tier.machine in (None, MACHINE)}
        self._flags, self.kernels = flags, list(self._tiers)

    def _compiler(self) -> list[str]:
        return [*shlex.split(os.environ.get("CXX") or "c++"), *self.FLAGS, *self._flags]

    def sources(self) -> list[Path]:
        return sorted([*self.csrc.rglob("*.h"), *self.csrc.rglob("*.cpp")])

    def _obstacle(self, name: str, work: Path) -> str | None:
        return self._probe(
            [*self._compiler(), *self._tiers[name].flags], work / "probe.cpp", _PROBE
        )

    def _tuning(self, tier: Tier) -> tuple[str, ...]:
        if tier.machine == "aarch64":
            return self.FOR_GCC_ON_ARM
        return self.FOR_GCC_VARIANTS if tier.parts == _VARIANT else ()

    def _compile(self, names: list[str], work: Path, define_hash: str) -> None:
        compiler = self._compiler()
        units = {
            path.stem: [define_hash, str(path)]
            for path in sorted(self.csrc.glob("*.cpp"))
            if not path.stem.startswith("tier_")
        }
        is_gcc = b"Free Software Foundation" in subprocess.check_output([*compiler, "--version"])
        flags = [*self.FOR_OUR_CODE, f"-I{self.csrc}", *(self.FOR_GCC if is_gcc else ())]
        for tier in (self._tiers[name] for name in names):
            tuning = self._tuning(tier) if is_gcc else ()
            for part in tier.parts:
                source = str(self.csrc / f"tier_{part}.cpp")
                units[f"{tier.name}_{part}"] = [*tier.flags, *tuning, source]

        def compile_unit(name: str) -> str:
            target = str(work / f"{name}.o")
            subprocess.run([*compiler, *flags, *units[name], "-c", "-o", target], check=True)
            return target

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            objects = list(pool.map(compile_unit, units))
        subprocess.run([*compiler, "-shared", *objects, "-o", self.library], check=True)


class CudaRecipe(Recipe):
    name, title, kernels = "cuda", "CUDA", ("cuda",)
    remedy = "install CUDA 12 or later, or set CUDACXX, then reinstall verikern"

    # Codes must be the reference's, so nothing is fused that the source does not fuse.
    FLAGS = (
        *("-std=c++17", "-O3", "--fmad=false"),
        "-Xcompiler=-fPIC,-fvisibility=hidden,-ffp-contract=off,-fno-strict-aliasing",
    )
    #: Machine code for A100 and H100, and PTX for whatever is newer.
    FOR_GPUS = (
        "-gencode=arch=compute_80,code=sm_80",
        "-gencode=arch=compute_90,code=[sm_90,compute_90]",
        "--threads=2",
        '-DVK_LAUNCH_HEADER="launch.cuh"',
    )

    def __init__(self, folder: Path | None = None, target: Sequence[str] = FOR_GPUS) -> None:
        super().__init__(folder)
        self._flags = *self.FLAGS, *target

    @staticmethod
    def nvcc() -> str:
        """The one that CUDACXX names, or else the first on the PATH or in the toolkit's folder."""
        toolkit = os.environ.get("CUDA_HOME") or "/usr/local/cuda"
        return os.environ.get("CUDACXX") or shutil.which("nvcc") or f"{toolkit}/bin/nvcc"

    def sources(self) -> list[Path]:
        return [*sorted(self.csrc.glob("*.cu*")), CPU.csrc / "abi.h", self.csrc / "abi.h"]

    def _obstacle(self, name: str, work: Path) -> str | None:
        headers = "#include <cuda_bf16.h>\n#include <cuda_fp8.h>\n#include <cmath>\n"
        return self._probe([self.nvcc(), *self._flags], work / "probe.cu", headers)

    def _compile(self, names: list[str], work: Path, define_hash: str) -> None:
        files = self.csrc / "kv_layout.cu", "-o", self.library
        subprocess.run([self.nvcc(), *self._flags, "-shared", define_hash, *files], check=True)


CPU, CUDA = CpuRecipe(), CudaRecipe()
RECIPES: dict[str, Callable[..., Recipe]] = {"cpu": CpuRecipe, "cuda": CudaRecipe}

if __name__ == "__main__":
    for chosen in sys.argv[1:] or RECIPES:
        RECIPES[chosen]().build()
