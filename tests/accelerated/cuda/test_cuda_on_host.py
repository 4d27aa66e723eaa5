"""The CUDA kernels' bodies, compiled for the host and run through their Python bindings.

This checks indexing, packing and arithmetic. It does not check launches, barriers or the GPU's own
conversion instructions.
"""

import contextlib
import shutil
from dataclasses import replace
from itertools import chain
from pathlib import Path

import pytest
import torch
from recording import record_as

from verikern.accelerated.cuda import call
from verikern.accelerated.cuda.kernels import KERNELS
from verikern.accelerated.native import build, library
from verikern.conformance.harness import suite
from verikern.conformance.harness.buffers import Buffers
from verikern.conformance.harness.runner import check
from verikern.conformance.records import RECORDS
from verikern.conformance.records.kv_write import KvWriteCase
from verikern.conformance.records.shared.kv_blocks import BlocksCase
from verikern.conformance.records.shared.layouts import quantized
from verikern.ops import selfcheck
from verikern.ops.catalog import CPU

pytestmark = pytest.mark.skipif(
    not shutil.which(build.CUDA.nvcc()), reason="needs nvcc, for CUDA's headers"
)

MODEL = Path(__file__).with_name("cuda_on_host.h")
# The GPU faults on a misaligned word and x86 does not, so the compiler is asked to.
ON_HOST = (
    *("-x=c++", f'-DVK_LAUNCH_HEADER="{MODEL}"'),
    "-Xcompiler=-fsanitize=alignment,-fsanitize-undefined-trap-on-error",
)
HOSTED = {k.op: replace(k, name="cuda_on_host", device_type="cpu") for k in KERNELS}
LAYOUT = quantized(16, 2, 32, torch.bfloat16)[-1]


@pytest.fixture(scope="module", autouse=True)
def _on_host(tmp_path_factory):
    recipe = build.CudaRecipe(tmp_path_factory.mktemp("cuda_on_host"), ON_HOST)
    recipe.build()
    if "could not build it" in (why := library.installed(recipe).missing.get("cuda", "")):
        pytest.skip(why)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(build, "CUDA", recipe)
        patch.setattr(call, "current_stream", lambda device: contextlib.nullcontext(0))
        yield


def require_passes(results):
    results = list(results)
    assert [f"{r.case.id}: {r.reason}" for r in results if r.status == "failed"] == []
    assert any(result.status == "passed" for result in results)


def outputs_of(op, case, inputs):
    record, buffers = RECORDS[op], Buffers(CPU, strided=False)
    bound = record.bind(HOSTED[op].factory(record.spec(case), CPU), case, inputs, buffers)
    buffers.fill()
    bound()
    outputs = {name: tensor.view(torch.uint8) for name, tensor in buffers.outputs().items()}
    assert list(buffers.damage()) == []
    return outputs


def test_every_body_conforms_and_passes_its_self_check():
    results = {op: [check(k, case) for case in RECORDS[op].cases()] for op, k in HOSTED.items()}
    record_as("cuda", "a build for the CPU", chain(*results.values()))
    for op, kernel in HOSTED.items():
        require_passes(results[op])
        assert selfcheck.failure(kernel, RECORDS[op].spec(BlocksCase(LAYOUT, 1)), CPU) is None


@pytest.mark.slow
def test_the_bodies_conform_in_the_long_tail():
    require_passes(check(k, case) for op, k in HOSTED.items() for case in RECORDS[op].slow_cases())


@pytest.mark.slow
def test_the_bodies_conform_at_real_sizes():
    for kernel in HOSTED.values():
        require_passes(suite.at_real_sizes([kernel]))


def test_an_index_outside_the_cache_is_treated_as_padding():
    tokens, blocks = KvWriteCase(LAYOUT, 3), BlocksCase(LAYOUT, 3)  # 32 slots; 7 blocks
    for op, case, name, size in (
        ("kv_write", tokens, "slots", 32),
        ("kv_gather", tokens, "slots", 32),
        ("kv_copy", blocks, "sources", 7),
        ("kv_copy", blocks, "targets", 7),
        ("kv_export", blocks, "blocks", 7),
        ("kv_import", blocks, "blocks", 7),
    ):
        inputs = RECORDS[op].inputs(case, case.generator())
        inputs[name][0] = -1
        padded = outputs_of(op, case, inputs)
        for bad in (size, -2, 2**32, 2**60, 2**63 - 1, -(2**63)):
            inputs[name][0] = bad
            torch.testing.assert_close(outputs_of(op, case, inputs), padded, msg=f"{op}: {bad}")


def test_binding_refuses_tensors_that_a_kernel_would_overrun():
    kernel = HOSTED["kv_export"].factory(RECORDS["kv_export"].spec(BlocksCase(LAYOUT, 1)), CPU)
    pages, blocks = torch.zeros(2, LAYOUT.page_bytes, dtype=torch.uint8), torch.arange(2)
    out = pages.clone().view(2, 16, 2, -1)
    for name, arguments in {
        "pages": (pages[:, 1:], blocks, out),
        "blocks": (pages, blocks.int(), out),
        "token_major": (pages, blocks, out[:1]),
    }.items():
        with pytest.raises(ValueError, match=f"{name} must be"):
            kernel.bind(*arguments)
