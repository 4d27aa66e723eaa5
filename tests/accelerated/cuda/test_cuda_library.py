"""The CUDA library: its build, its machine code and, where there is a GPU, streams and graphs."""

import re
import shutil
import subprocess

import pytest
import torch

from verikern.accelerated.cuda import device as gpu
from verikern.accelerated.cuda.kernels import KERNELS
from verikern.accelerated.native import build, library
from verikern.conformance.harness.buffers import Buffers
from verikern.conformance.harness.runner import why_not_here
from verikern.conformance.records import RECORDS

MISSING = library.installed(build.CUDA).missing.get("cuda")
NO_GPU = gpu.why_no_gpu() or why_not_here(KERNELS[0])
needs_library = pytest.mark.skipif(bool(MISSING), reason=str(MISSING))


@pytest.mark.parametrize(("nvcc", "why"), [("no-such-nvcc", "was found"), ("false", "could not")])
def test_a_build_without_a_working_nvcc_keeps_the_reason(tmp_path, monkeypatch, nvcc, why):
    monkeypatch.setenv("CUDACXX", nvcc)
    (recipe := build.CudaRecipe(tmp_path)).build()
    monkeypatch.setattr(library, "installed", lambda _: library.Library(recipe))
    assert why in gpu.describe_gpu(torch.device("cuda")).unavailable["cuda"]


@pytest.mark.parametrize(("version", "why"), [(None, "without CUDA"), ("13.0", "no NVIDIA GPU")])
def test_what_torch_lacks_is_a_reason(monkeypatch, version, why):
    monkeypatch.setattr(torch.version, "cuda", version)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    unavailable = gpu.describe_gpu(torch.device("cuda")).unavailable
    assert why in unavailable["cuda"] and why in unavailable["triton"]


@needs_library
def test_a_stale_library_is_not_used(monkeypatch):
    monkeypatch.setattr(build.CUDA, "source_hash", lambda: "another")
    stale = library.Library(build.CUDA)
    assert stale.dll is None and "older than its sources" in stale.missing["cuda"]


@needs_library
def test_both_architectures_and_ptx_are_there_and_nothing_spills():
    tool = shutil.which("cuobjdump") or pytest.importorskip("triton").knobs.nvidia.cuobjdump.path
    path = build.CUDA.library
    assert "sm_90.ptx" in subprocess.check_output([tool, "-lptx", path], text=True)
    usage = subprocess.check_output([tool, "-res-usage", path], text=True)
    assert {"sm_80", "sm_90"} == set(re.findall(r"arch = (\w+)", usage))
    assert re.findall(r"STACK:(\d+).*LOCAL:(\d+)", usage) == [("0", "0")] * 2 * len(KERNELS)


@pytest.mark.skipif(bool(NO_GPU), reason=str(NO_GPU))
@pytest.mark.parametrize("how", ["side stream", "graph"])
@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.op)
def test_a_call_runs_on_the_callers_stream(kernel, how):
    record, device = RECORDS[kernel.op], torch.device("cuda")
    case = list(record.cases())[-1]
    inputs, buffers = record.inputs(case, case.generator()), Buffers(device, case.strided)
    call = record.bind(kernel.factory(record.spec(case), device), case, inputs, buffers)
    torch.cuda.synchronize()
    if how == "graph":
        # The inputs are still poison, so only the replay can give the right result.
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            call()
        buffers.fill()
        graph.replay()
    else:
        # Bound indices are -1 until the side stream copies them in, after a long wait.
        buffers.fill()
        indices = call._kept.get("slots", call._kept.get("blocks", call._kept.get("sources")))
        real = indices.clone()
        indices.fill_(-1)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**8)
            indices.copy_(real)
            call()
    torch.cuda.synchronize()
    expected = record.expected(case, inputs)
    assert all((expected[name].used(out) <= 1).all() for name, out in buffers.outputs().items())
