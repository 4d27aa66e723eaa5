"""The cuBLAS linear layer, with torch's CPU products in the place of cuBLAS's."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from recording import record_as
from stand_in_capture import StandInCapturer
from torch.utils._python_dispatch import TorchDispatchMode

from verikern.accelerated.cuda.kernels import CUBLAS
from verikern.conformance.harness import runner
from verikern.conformance.records.linear import RECORD, LinearCase
from verikern.ops import selfcheck
from verikern.ops.catalog import CPU
from verikern.reference.ops.linear import LinearSpec

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
ON_CPU = replace(CUBLAS, name="cublas_on_cpu", device_type="cpu")
SETTINGS = torch.backends.cuda.matmul


def may_be_narrow(dtype):
    return {
        BF16: SETTINGS.allow_bf16_reduced_precision_reduction,
        FP16: SETTINGS.allow_fp16_reduced_precision_reduction or SETTINGS.allow_fp16_accumulation,
        FP32: SETTINGS.fp32_precision == "tf32",
    }[dtype]


class Cublas(TorchDispatchMode):
    """Has `out_dtype`, which torch's CPU product lacks, and takes any shortcut that is allowed."""

    shortcuts = True

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op not in (torch.ops.aten.mm.out, torch.ops.aten.mm.dtype_out):
            return op(*args, **kwargs or {})
        (x, weight, *given), out = args, kwargs["out"]
        assert [out.dtype] == (given or [x.dtype])
        halves = zip(x.float().chunk(2, 1), weight.float().chunk(2), strict=True)
        kept = BF16 if self.shortcuts and may_be_narrow(x.dtype) else FP32
        return out.copy_(sum((a @ b).to(kept).float() for a, b in halves))


@pytest.fixture(autouse=True)
def _cublas():
    with Cublas():
        yield


def test_it_conforms_in_every_dtype():
    cases = [case for case in RECORD.cases() if not case.weights]
    results = [runner.check(ON_CPU, case) for case in cases]
    record_as("cublas", "torch's CPU products", results)
    assert [str(result) for result in results if result.status != "passed"] == []
    assert {case.dtype for case in cases} == {BF16, FP16, FP32}


@pytest.mark.parametrize("fp32_out", [False, True])
@pytest.mark.parametrize(("bias", "scale"), [(False, 1.0), (False, 0.3), (True, 0.3)])
def test_a_bound_call_replays_as_a_graph(monkeypatch, fp32_out, bias, scale):
    monkeypatch.setattr(runner, "capturer_for", lambda kernel: capturer)
    monkeypatch.setattr(Cublas, "shortcuts", False)  # a real graph keeps the captured algorithm
    capturer, case = StandInCapturer(), LinearCase(BF16, 3, 5, 64, bias, scale, fp32_out)
    result = runner.check(ON_CPU, case)
    assert result.status == "passed", str(result)
    assert capturer.replays == 1


@pytest.mark.parametrize(
    ("dtype", "name"),
    [
        (BF16, "allow_bf16_reduced_precision_reduction"),
        (FP16, "allow_fp16_accumulation"),
        (FP32, "allow_tf32"),
    ],
)
def test_torchs_shortcuts_are_not_taken_and_stay_allowed(request, dtype, name):
    request.addfinalizer(partial(setattr, SETTINGS, name, getattr(SETTINGS, name)))
    setattr(SETTINGS, name, True)
    result = runner.check(ON_CPU, LinearCase(dtype, 3, 50, 64, fp32_out=True))
    assert result.status == "passed", str(result)
    assert getattr(SETTINGS, name)


def test_it_passes_its_self_check():
    assert selfcheck.failure(ON_CPU, LinearSpec(1, 1, BF16), CPU) is None


def test_rows_are_looked_up_with_no_host_sync():
    kernel, weight = (
        CUBLAS.factory(LinearSpec(2, 3, BF16), CPU),
        torch.arange(6).view(3, 2).to(BF16),
    )
    kernel.load(weight)
    ids, out = torch.tensor([0, 0], dtype=torch.int32), torch.zeros(2, 2, dtype=BF16)
    replay = StandInCapturer().record(lambda: out.copy_(kernel.rows(ids)))
    ids[0] = 2
    replay()
    assert out.tolist() == [[4, 5], [0, 1]]


@pytest.mark.parametrize(("height", "first"), [(4, 0), (2, 2), (1, -1)])
def test_rows_that_do_not_fit_are_refused(height, first):
    with pytest.raises(ValueError, match="weight must be at most"):
        CUBLAS.factory(LinearSpec(2, 3, BF16), CPU).load(torch.ones(height, 2, dtype=BF16), first)
