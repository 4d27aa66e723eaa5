"""The Arm kernels under qemu, which traps any instruction that its CPU lacks."""

import json
from pathlib import Path

import guest
import on_arm
import pytest
from recording import recording_flags

from verikern.ops.catalog import KERNELS

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not guest.LIBRARY.exists(), reason="run `nox -s arm`"),
]

#: qemu's name, the features, the tiers that no older one runs, and those for floats and integers.
CPUS = [
    ("cortex-a72", "asimd", "neon portable", "neon", "neon"),
    ("neoverse-n1", "asimd asimddp", "neon_dot", "neon", "neon_dot"),
    # qemu computes pointer authentication, and SVE for torch, very slowly.
    (
        "max,pauth=off,sve=off",
        "asimd asimddp bf16 i8mm",
        "neon_i8mm neon_bf16",
        "neon_bf16",
        "neon_i8mm",
    ),
]


@pytest.mark.parametrize(
    ("cpu", "features", "tiers", "floats", "integers"), CPUS, ids=["a72", "n1", "max"]
)
def test_its_kernels_conform_and_generate(tiny, cpu, features, tiers, floats, integers):
    name, model = cpu.partition(",")[0], str(tiny("moe"))
    flags = *(f"*/{tier}" for tier in tiers.split()), *recording_flags(name, f"qemu's {name}")
    report = json.loads(guest.run_python(cpu, Path(on_arm.__file__), model, *flags))
    assert report["features"] == features.split()
    assert report["failures"] == []
    passed = {f"{c['op']}/{c['kernel']}" for c in report["matrix"] if c["status"] == "passed"}
    assert passed == {kernel.id for kernel in KERNELS if kernel.name in tiers.split()}
    for weights, there in report["models"].items():
        assert there["kernels"]["experts"] == (floats if weights == "bf16" else integers)
        assert there["kernels"]["attention"] == "neon"
        assert there["alone"] == there["batch"]
        _, logprobs = on_arm.answers(model, **on_arm.OPTIONS[weights])["alone"]
        # As between two x86 tiers, a router's near tie may move a few tokens further.
        errors = sorted(abs(a - b) for a, b in zip(logprobs, there["alone"][1], strict=True))
        assert errors[len(errors) // 2] < 0.03
