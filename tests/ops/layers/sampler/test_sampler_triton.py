"""When the Triton sampler is chosen, and whether it compiles."""

import subprocess
import sys

import pytest
import torch
from triton_compile import TARGETS, Variant, usage

from verikern.accelerated.triton import kernels
from verikern.ops.catalog import KERNELS
from verikern.ops.layers.sample import Sampler
from verikern.reference.ops.sample import SampleSpec
from verikern.registry import Device, UnsupportedError, resolve

SPEC = SampleSpec(151936, torch.bfloat16)


def test_auto_never_picks_the_interpreter(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert Sampler(9, torch.float32, "cpu").backend != "triton"


def test_cpu_tensors_need_the_interpreter(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(UnsupportedError, match="TRITON_INTERPRET=1"):
        Sampler(9, torch.float32, "cpu", "triton")


def test_a_gpu_gets_triton_unless_it_is_missing(monkeypatch):
    assert resolve(KERNELS, SPEC, Device("cuda")).winner.name == "triton"
    monkeypatch.setitem(sys.modules, "triton", None)
    selection = resolve(KERNELS, SPEC, kernels.describe(Device("cuda")))
    assert selection.winner.backend == "reference"
    assert "install verikern[gpu]" in str(selection.losers[0])


def test_sampling_on_the_cpu_imports_no_triton_and_starts_no_cuda():
    script = """
import sys, torch, verikern
from verikern.ops.layers.sample import SamplingParams, sample
sample(torch.zeros(1, 4), SamplingParams())
assert "triton" not in sys.modules and not torch.cuda.is_initialized()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "logits", "size"),
    [
        *((target, "*fp32", "i32") for target in TARGETS),
        *((target, "*bf16:16", "i32:16") for target in TARGETS),
        ("sm_90", "*bf16", "i32"),
        ("sm_80", "*fp16:16", "i32:16"),
    ],
)
def test_it_compiles_without_spills(target, logits, size):
    pytest.importorskip("triton")
    from verikern.accelerated.triton.sample.launch import OPTIONS, row_options

    package = "verikern.accelerated.triton"
    i32, i64, fp32, fp64 = (f"*{kind}:16" for kind in ("i32", "i64", "fp32", "fp64"))
    batch = f"{package}.sample.logits:Batch", [logits, size, size, i64, i32, fp32, i32, fp32, i32]
    for_rows = row_options(amd=target == "gfx942")
    launches = [
        ("find_maxima", [batch, False], OPTIONS),
        ("find_maxima", [batch, True], OPTIONS),
        ("draw", [batch, i64, i64], for_rows),
        ("report", [batch, i64, i64, fp64, i32, fp32], for_rows),
    ]
    variants = [Variant(f"{package}.sample.kernels:{n}", *rest) for n, *rest in launches]
    used = usage(variants, target)
    assert [each.scratch for each in used] == [0] * len(launches), used
    assert used[0].registers <= 64, "the pass over memory needs many programs in flight"
