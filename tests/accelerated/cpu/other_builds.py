"""Runs the C++ kernels in another process, as this host would not normally run them."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from verikern.accelerated.native import build
from verikern.conformance.harness.runner import why_not_here
from verikern.ops.catalog import KERNELS

HERE = Path(__file__).parent
TIERS = {tier.name: tier for tier in build.TIERS}
COMPILER = shlex.split(os.environ.get("CXX") or "c++")
#: The tiers whose further instructions instruction_models.h has, and the tier that each extends.
MODELLED = {
    "avx2_vnni": "avx2",
    "avx512_vnni": "avx512",
    "avx512_bf16": "avx512",
    "amx": "avx512",
    "amx_fp16": "avx512",
}
#: Cases of linear and of experts at odd shapes, in every format and dtype.
SAMPLE = "--case", "strided=True*bias=True*"


def run(*command, **environment):
    environment = {**os.environ, "OMP_NUM_THREADS": "1", **environment}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def require_conformance(folder, names, *args, **environment):
    """Of every kernel of these tiers, in the library in `folder`."""
    features = ",".join(feature for name in names for feature in TIERS[name].features)
    command = HERE / "conform_library.py", folder, features, *(f"*/{name}" for name in names)
    extent = () if {"--all", "--case"} & set(args) else ("--regular",)
    cells = json.loads(run(sys.executable, *command, *extent, *args, **environment))["matrix"]
    passed = {f"{c['op']}/{c['kernel']}" for c in cells if c["status"] == "passed"}
    # The other products have the same entry points as these two, and a pattern may miss them.
    ops = ("linear/", "experts/") if "--case" in args else ""
    assert passed >= {kernel for kernel in kernels_of(*names) if kernel.startswith(ops)} != set()


def kernels_of(*names):
    return {kernel.id for kernel in KERNELS if kernel.name in names}


def why_not(name):
    return why_not_here(next(kernel for kernel in KERNELS if kernel.name == name))


def require_tier(name):
    if why := why_not(name):
        pytest.skip(f"{name}: {why}")


def runnable(name):
    """The tier as this host can run it, with any instructions beyond its base in software."""
    base = MODELLED.get(name, name)
    require_tier(base)
    return TIERS[name] if base == name else modelled(name, base)


def modelled(name, base):
    """The tier, built for the instructions of `base` alone."""
    return TIERS[name]._replace(header=str(HERE / "modelled_isa.h"), features=TIERS[base].features)


def compile_for_avx512(source, output, *flags):
    require_tier("avx512")
    options = "-std=c++17", "-O2", "-mavx512f", "-Wall", "-Wextra", f"-I{HERE}", *flags
    run(*COMPILER, *options, source, "-o", output)
    return str(output)
