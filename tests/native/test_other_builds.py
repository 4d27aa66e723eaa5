"""Conformance of the C++ as this host does not normally run it: modelled, sanitized or emulated."""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from verikern.accelerated.cpu import build
from verikern.conformance.runner import why_not_here
from verikern.ops.catalog import KERNELS, describe

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
TIERS = {tier.name: tier for tier in build.TIERS}
COMPILER = shlex.split(os.environ.get("CXX") or "c++")


def run(*command, **environment):
    environment = {**os.environ, "OMP_NUM_THREADS": "1", **environment}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def conform(folder, *args, modelled="", **environment):
    return run(sys.executable, HERE / "conform_library.py", folder, modelled, *args, **environment)


def passed(report):
    return set(re.findall(r"^(\S+): .*\d+ passed", report, re.MULTILINE))


def kernels_of(*tiers):
    return {kernel.id for kernel in KERNELS if kernel.name in tiers}


def require_tier(name):
    if why := why_not_here(next(kernel for kernel in KERNELS if kernel.name == name)):
        pytest.skip(f"{name}: {why}")


def runnable(name):
    """The tier as this host can run it, and the features that it then models in software."""
    if name != "avx512_bf16":
        require_tier(name)
        return TIERS[name], ""
    require_tier("avx512")
    header = str(HERE / "avx512_bf16_model.h")
    return TIERS[name]._replace(header=header, features=TIERS["avx512"].features), "avx512_bf16"


def test_bf16_kernels_conform_on_a_model_of_their_instruction(tmp_path):
    tier, modelled = runnable("avx512_bf16")
    build.build(tmp_path, [tier])
    report = conform(tmp_path, "*/avx512_bf16", modelled=modelled)
    assert passed(report) == kernels_of("avx512_bf16")


@pytest.mark.parametrize("name", TIERS)
def test_the_sanitizers_find_nothing(name, tmp_path):
    tier, modelled = runnable(name)
    # libstdc++ comes early too, or ASan finds no __cxa_throw to wrap when torch raises.
    runtimes = [
        run(*COMPILER, f"-print-file-name={file}").strip()
        for file in ("libasan.so", "libstdc++.so")
    ]
    if not all(map(os.path.isabs, runtimes)):
        pytest.skip("the compiler has no shared AddressSanitizer runtime")
    flags = "-O1", "-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"
    build.build(tmp_path, [tier], flags)
    assert b"__asan_report_store" in (tmp_path / build.LIBRARY).read_bytes()
    sanitized = {"LD_PRELOAD": ":".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"}
    report = conform(tmp_path, f"*/{name}", "--no-guards", modelled=modelled, **sanitized)
    assert passed(report) == kernels_of(name)


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"),
    reason="needs qemu-x86_64 (Debian's qemu-user) on x86-64",
)
@pytest.mark.parametrize(("cpu", "best"), [("Haswell", "avx2"), ("Nehalem", "portable")])
def test_an_older_cpu_runs_its_best_tier(cpu, best):
    """qemu traps any instruction that the CPU lacks, such as one that leaked between tiers."""
    if why := describe().unavailable.get(best):
        pytest.skip(why)
    report = run("qemu-x86_64", "-cpu", cpu, sys.executable, HERE / "conform_chosen.py")
    assert set(report.split()) == kernels_of(best)
