"""Conformance of the C++ as this host does not normally run it: modelled, sanitized or emulated."""

import os
import platform
import shutil
import subprocess
import sys

import pytest
from other_builds import (
    COMPILER,
    HERE,
    MODELLED,
    SAMPLE,
    TIERS,
    kernels_of,
    modelled,
    require_conformance,
    require_tier,
    run,
    runnable,
    why_not,
)
from recording import recording_flags

from verikern.accelerated.native import build
from verikern.ops.catalog import describe
from verikern.reference.ops.quantize import CONVERSIONS

pytestmark = pytest.mark.slow


def on_a_model(name):
    return recording_flags(name, "a model of its instructions")


@pytest.mark.parametrize("name", MODELLED)
def test_a_tier_conforms_on_a_model_of_its_instructions(name, tmp_path):
    build.CpuRecipe(tmp_path, [runnable(name)]).build()
    require_conformance(tmp_path, [name], *["--all"] * name.startswith("amx"), *on_a_model(name))


@pytest.mark.parametrize("name", [name for name, tier in TIERS.items() if tier.lanes == 16])
def test_a_wide_tier_conforms_on_a_model_of_avx512(name, tmp_path):
    require_tier("avx2")
    if not why_not("avx512"):
        pytest.skip("this CPU runs AVX-512 itself")
    build.CpuRecipe(tmp_path, [modelled(name, "avx2")], ("-O1", "-w")).build()
    require_conformance(tmp_path, [name], *on_a_model(name))


@pytest.mark.parametrize("name", build.CPU.kernels)
def test_the_sanitizers_find_nothing(name, tmp_path):
    tier = runnable(name)
    # libstdc++ comes early too, or ASan finds no __cxa_throw to wrap when torch raises.
    runtimes = [
        run(*COMPILER, f"-print-file-name={file}").strip()
        for file in ("libasan.so", "libstdc++.so")
    ]
    if not all(map(os.path.isabs, runtimes)):
        pytest.skip("the compiler has no shared AddressSanitizer runtime")
    flags = "-O1", "-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"
    build.CpuRecipe(tmp_path, [tier], flags).build()
    assert b"__asan_report_store" in (tmp_path / build.CPU.library.name).read_bytes()
    sanitized = {"LD_PRELOAD": ":".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"}
    cases = SAMPLE if name in MODELLED else ()
    require_conformance(tmp_path, [name], "--no-guards", *cases, **sanitized)


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"),
    reason="needs qemu-x86_64 (Debian's qemu-user) on x86-64",
)
@pytest.mark.parametrize(("cpu", "best"), [("Haswell", "avx2"), ("Nehalem", "portable")])
def test_an_older_cpu_runs_its_best_tier(cpu, best):
    """qemu traps any instruction that the CPU lacks, such as one that leaked between tiers."""
    if why := describe().unavailable.get(best):
        pytest.skip(why)
    numpy = "qemu-x86_64", "-cpu", cpu, sys.executable, "-c", "import numpy"
    if subprocess.run(numpy, capture_output=True, check=False).returncode:
        pytest.skip(
            f"NumPy itself does not run on {cpu}, as when OPENBLAS_CORETYPE names a newer CPU"
        )
    report = run("qemu-x86_64", "-cpu", cpu, sys.executable, HERE / "conform_chosen.py")
    ran = {tuple(line.split()) for line in report.splitlines()}
    assert {kernel for kernel, _ in ran} == kernels_of(best)
    for op in ("linear", "experts"):
        assert {name for kernel, name in ran if kernel == f"{op}/{best}"} > {"None", *CONVERSIONS}
