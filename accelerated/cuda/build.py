"""Compiles the CUDA library. Run this file to rebuild an editable install.

setup.py loads it by path before anything is installed, so it imports only the standard library.
"""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

SOURCES = Path(__file__).resolve().parent / "csrc"
IN_PLACE = SOURCES.parent / "lib"
LIBRARY = "libverikern_cuda.so"
REPORT = "build.json"  # {"cuda": why it was left out}, or empty
NAME = "cuda"

# Codes must be the reference's, so nothing is fused that the source does not fuse.
FLAGS = (
    *("-std=c++17", "-O3", "--fmad=false", "-shared"),
    "-Xcompiler=-fPIC,-fvisibility=hidden,-ffp-contract=off,-fno-strict-aliasing",
)
#: Machine code for A100 and H100, and PTX for whatever is newer.
FOR_GPUS = (
    "-gencode=arch=compute_80,code=sm_80",
    "-gencode=arch=compute_90,code=[sm_90,compute_90]",
    "--threads=2",
    '-DVK_LAUNCH_HEADER="launch.cuh"',
)


def source_hash() -> str:
    digest = hashlib.sha256()
    for path in (*sorted(SOURCES.glob("*.cu*")), *headers_of_the_abi()):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def headers_of_the_abi() -> tuple[Path, Path]:
    return SOURCES.parents[1] / "cpu/csrc/abi.h", SOURCES / "abi.h"


def find_nvcc() -> str | None:
    """The one that CUDACXX names, or else the first on the PATH or in the toolkit's folder."""
    if named := os.environ.get("CUDACXX"):
        return shutil.which(named)
    toolkit = os.environ.get("CUDA_HOME") or "/usr/local/cuda"
    return shutil.which("nvcc") or shutil.which(f"{toolkit}/bin/nvcc")


def build(folder: Path, target: Sequence[str] = FOR_GPUS) -> None:
    """Writes the library and its report into `folder`.

    Without an nvcc that works there is no library, and the report says why. Any other compile
    error is raised.
    """
    folder.mkdir(parents=True, exist_ok=True)
    (folder / LIBRARY).unlink(missing_ok=True)
    why = "nvcc was not found when verikern was installed"
    if nvcc := find_nvcc():
        compiler = [nvcc, *FLAGS, *target]
        source = f'-DVK_SOURCE_HASH="{source_hash()}"', str(SOURCES / "kv_layout.cu")
        result = _run([*compiler, *source, "-o", str(folder / LIBRARY)])
        why = _obstacle(compiler) if result.returncode else ""
        if not why:
            print(result.stderr, end="", file=sys.stderr)
            result.check_returncode()
    remedy = "install CUDA 12 or later, or set CUDACXX, then reinstall verikern"
    left_out = {NAME: f"{why}; {remedy}"} if why else {}
    if why:
        print(f"verikern: left out the CUDA kernels: {left_out[NAME]}", file=sys.stderr)
    (folder / REPORT).write_text(json.dumps(left_out, indent=1))


def _obstacle(compiler: list[str]) -> str:
    """Why the toolchain cannot build even an empty library with our flags; empty if it can."""
    with tempfile.TemporaryDirectory() as work:
        probe = Path(work, "probe.cu")
        probe.write_text("#include <cuda_bf16.h>\n#include <cuda_fp8.h>\n#include <cmath>\n")
        result = _run([*compiler, str(probe), "-o", f"{work}/probe.so"])
    if result.returncode == 0:
        return ""
    lines = result.stderr.replace(f"{work}/", "").splitlines() or ["it failed"]
    complaint = next((line for line in lines if "error" in line or "fatal" in line), lines[0])
    return f"{compiler[0]} could not build it ({complaint.strip()})"


def _run(command: list[str]) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, capture_output=True, text=True, errors="replace")


if __name__ == "__main__":
    build(IN_PLACE)
