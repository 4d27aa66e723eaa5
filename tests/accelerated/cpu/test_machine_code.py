"""The installed AMX, VNNI and BF16 code, with each refused instruction run in software."""

import json
import re
import shutil
import subprocess
import sys

import pytest
from other_builds import (
    HERE,
    MODELLED,
    SAMPLE,
    TIERS,
    compile_for_avx512,
    require_conformance,
    run,
)

from verikern.accelerated.native import build
from verikern.ops.catalog import describe

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the trap is written for Linux")


@pytest.fixture(scope="module")
def trap(tmp_path_factory):
    output = tmp_path_factory.mktemp("trap") / "trap.so"
    return compile_for_avx512(HERE / "instruction_trap.cpp", output, "-shared", "-fPIC")


def require_built(*names):
    for name in names:
        if why := describe().unavailable.get(name):
            pytest.skip(f"{name}: {why}")


def test_the_tile_code_conforms(trap):
    names = "amx", "amx_fp16"
    require_built(*names)
    require_conformance(build.CPU.folder, names, *SAMPLE, LD_PRELOAD=trap)


@pytest.mark.slow
def test_the_vector_code_conforms(trap):
    """Only on cases of few tokens, since a trap for each vector is slow."""
    names = [name for name in MODELLED if not name.startswith("amx")]
    require_built(*names)
    require_conformance(build.CPU.folder, names, "--case", "*=[579],*bias=True*", LD_PRELOAD=trap)


@pytest.fixture(scope="module", params=["amx", pytest.param("amx_fp16", marks=pytest.mark.slow)])
def report(trap, request):
    """Of a CPU with this tier's features."""
    require_built("amx", request.param)
    if "amx_tile" in describe().features:
        pytest.skip("this CPU runs tile instructions itself, so the model sees none")
    features = ",".join(TIERS[request.param].features)
    output = run(sys.executable, HERE / "report_tile_work.py", trap, features)
    return json.loads(output) | {"best": request.param}


def test_every_format_passes_its_self_check_and_is_chosen(report):
    assert len(report["layers"]) == 10
    for layer in report["layers"]:
        in_fp16 = layer["dtype"] == "torch.float16" and layer["quantization"] in (None, "fp8")
        assert layer["kernel"] == (report["best"] if in_fp16 else "amx")


def test_a_prefill_loads_at_most_one_tile_for_each_multiply(report):
    for layer in report["layers"]:
        assert 0 < layer["loads"] <= layer["multiplies"], layer


def test_every_thread_releases_its_tiles(report):
    assert not any(work["threads_with_tiles"] for work in (*report["layers"], report["ceiling"]))


def test_integer_formats_give_the_bits_of_avx512(report):
    integers = [layer for layer in report["layers"] if layer["quantization"] not in (None, "fp8")]
    assert [layer["same_bits_as_avx512"] for layer in integers] == [True] * 6


def test_an_infinite_activation_stays_infinite_when_it_is_split(report):
    for layer in report["layers"]:
        assert layer["same_infinities"], layer


def test_the_ceiling_reports_the_work_that_it_did(report):
    assert report["ceiling"]["flops"] == report["ceiling"]["multiplies"] * 2 * 16 * 16 * 32 > 0


@pytest.mark.slow
def test_a_disassembler_reads_the_spelled_out_fp16_instruction():
    """The trap's decoder alone could share a mistake with the bytes."""
    require_built("amx_fp16")
    knows = subprocess.run(["as", "-o", "/dev/null"], input=b"tdpfp16ps %tmm0, %tmm1, %tmm2\n")
    if knows.returncode or not shutil.which("objdump"):
        pytest.skip("needs binutils 2.40")
    code = run("objdump", "-d", "--no-show-raw-insn", build.CPU.library)
    fp16, bf16 = (set(re.findall(rf"tdp{kind}ps\s+(\S+)", code)) for kind in ("fp16", "bf16"))
    assert fp16 == bf16 and len(fp16) == 4
