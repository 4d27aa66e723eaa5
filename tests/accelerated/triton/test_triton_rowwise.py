"""Triton's small ops: on a GPU if there is one, and otherwise in the interpreter."""

from dataclasses import replace

import pytest
import torch
from triton_launches import launches

import verikern as vk
from verikern.conformance.harness import suite
from verikern.conformance.harness.buffers import Buffers
from verikern.conformance.harness.runner import Question, check, device_for, why_not_here
from verikern.conformance.records import RECORDS
from verikern.conformance.records.add import AddCase
from verikern.conformance.records.gate import GateCase
from verikern.conformance.records.kv_write import KvWriteCase
from verikern.conformance.records.latent_write import LatentWriteCase
from verikern.conformance.records.reweight import ReweightCase
from verikern.conformance.records.rms_norm import RmsNormCase
from verikern.conformance.records.rope import RopeCase
from verikern.conformance.records.route import RouteCase
from verikern.conformance.records.shared.layouts import latents, plain, quantized
from verikern.conformance.records.softcap import SoftcapCase
from verikern.ops import definitions, selfcheck
from verikern.ops.catalog import KERNELS
from verikern.reference.formats.kv_formats import KV_FORMATS
from verikern.reference.formats.kv_layout import KvLayout
from verikern.reference.ops.attention import KvWriteSpec
from verikern.reference.ops.route import Grouping
from verikern.registry import Device, resolve

BF16, FP16 = torch.bfloat16, torch.float16
_NAME = "triton" if torch.cuda.is_available() else "triton_interpreter"
TRITON = {kernel.op: kernel for kernel in KERNELS if kernel.name == _NAME}
DEVICE = device_for(TRITON["rope"])
FP8, E5M2 = (one for one in quantized(16, 2, 64, BF16) if one.format.name.startswith("fp8"))
DEEPSEEK = RouteCase(True, 3, 256, 8, grouping=Grouping(8, 4, True, 2.5), bias=True)
#: Calls as models make them.
CASES = [
    ("rms_norm", RmsNormCase(BF16, 3, 1024, scale=0.22)),
    ("rms_norm", RmsNormCase(FP16, 3, 128, groups=5, in_place=True, strided=True)),
    ("gate", GateCase(BF16, 3, 2048)),
    ("gate", GateCase(FP16, 3, 1100, strided=True)),
    ("gate", GateCase(BF16, 3, 256, gelu=True)),
    ("add", AddCase(BF16, 3, 1536, gain=0.3)),
    ("add", AddCase(FP16, 3, 1100, fp32_total=False, out=False, scale=16.0, strided=True)),
    ("softcap", SoftcapCase(6, 2100, extreme=True)),
    ("reweight", ReweightCase(9, 5, 8)),
    ("latent_write", LatentWriteCase(latents(32, 512, 64)[0], 17)),
    ("latent_write", LatentWriteCase(latents(5, 7, 6)[3], 33, strided=True)),
    ("rope", RopeCase(BF16, 3, 24, 64)),
    ("rope", RopeCase(FP16, 3, 3, 80, affine=True, strided=True)),
    ("route", RouteCase(True, 9, 32, 8)),
    ("route", RouteCase(False, 3, 60, 4, "tied")),
    ("route", DEEPSEEK),
    ("route", RouteCase(False, 3, 160, 6, grouping=Grouping(8, 3, False, 16.0))),
    ("kv_write", KvWriteCase(plain(16, 2, 128)[0], 17, skips=True)),
    ("kv_write", KvWriteCase(FP8, 17, extreme=True)),
    ("kv_write", KvWriteCase(replace(E5M2, dtype=FP16, head_dim=7), 17, strided=True)),
]
FIRST = dict(reversed(CASES))

pytestmark = pytest.mark.skipif(
    bool(why_not_here(TRITON["rope"])), reason=why_not_here(TRITON["rope"])
)


def outputs_of(op, case, inputs):
    record, buffers = RECORDS[op], Buffers(DEVICE, strided=False)
    call = record.bind(TRITON[op].factory(record.spec(case), DEVICE), case, inputs, buffers)
    buffers.fill()
    call()
    outputs = buffers.outputs()
    assert list(buffers.damage()) == []
    return outputs


@pytest.mark.parametrize(("op", "case"), CASES, ids=lambda item: getattr(item, "id", item))
def test_a_models_call_conforms(op, case):
    result = check(TRITON[op], case)
    assert result.status == "passed", str(result)


@pytest.mark.slow
@pytest.mark.skipif(DEVICE.type == "cuda", reason="tests/conformance has a GPU's kernels")
@pytest.mark.parametrize("op", FIRST)
def test_the_whole_record_conforms_in_the_interpreter(op):
    results = suite.run([TRITON[op]])
    assert [str(result) for result in results if result.status == "failed"] == []
    assert any(result.status == "passed" for result in results)


@pytest.mark.parametrize("name", ["fp8", "fp8_e5m2"])
@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_every_16_bit_number_gets_the_references_fp8_code(name, dtype):
    layout = KvLayout(16, 1, 512, dtype, KV_FORMATS[name].scaled(1.0, 0.3))
    case = KvWriteCase(layout, 128)
    every = torch.arange(2**16, dtype=torch.int32).short().view(dtype).view(128, 1, 512)
    inputs = {**Question("kv_write", case).inputs, "key": every, "value": every}
    assert Question("kv_write", case, inputs).judge(outputs_of("kv_write", case, inputs)) == (0, "")


@pytest.mark.parametrize("slot", [32, -2, 2**62])
def test_a_slot_outside_the_cache_is_skipped(slot):
    question = Question("kv_write", case := KvWriteCase(FP8, 3))  # 32 slots
    slots = question.inputs["slots"]
    slots[1] = -1
    inputs = {**question.inputs, "slots": slots.where(slots >= 0, slot)}
    assert question.judge(outputs_of("kv_write", case, inputs)) == (0, "")


@pytest.mark.parametrize("position", [50, -1, 2**31 - 1])
def test_a_position_outside_the_table_spoils_only_its_own_token(position):
    question = Question("rope", case := RopeCase(BF16, 3, 2, 8))  # 50 positions
    expected = question.expected["x"]
    question.inputs["positions"][1] = position
    x = outputs_of("rope", case, question.inputs)["x"]
    assert x[1].isnan().all()
    assert (expected.used(x)[[0, 2]] <= 1).all()


@pytest.mark.parametrize("op", FIRST)
def test_a_tensor_of_the_wrong_dtype_is_refused_when_it_is_bound(op):
    question = Question(op, FIRST[op])
    for name in set(question.inputs):
        with pytest.raises(ValueError, match="must be torch"):
            outputs_of(op, FIRST[op], {**question.inputs, name: question.inputs[name].double()})


@pytest.mark.parametrize(("op", "case"), [*FIRST.items(), ("route", DEEPSEEK)])
def test_the_self_check_passes_it_and_fails_a_careless_one(op, case):
    class Careless:
        def __init__(self, spec, device):
            self._kernel = definitions.REFERENCE[op].factory(spec, device)

        def bind(self, first, *rest):
            if op == "kv_write":  # keys for values
                return self._kernel.bind(first, first, *rest[1:])
            if op == "gate":  # the values gate the gate
                return self._kernel.bind(rest[0], first, *rest[1:])
            if op == "add":  # no gain
                return self._kernel.bind(first, *rest[:3])
            if op in ("softcap", "reweight"):
                return self._kernel.bind(first, *rest[:-1], 2 * rest[-1])
            if case is FIRST["route"] or op == "latent_write":
                return self._kernel.bind(-first, *rest)
            return self._kernel.bind(first, *rest[:2])  # no residual, affine or bias

    spec = RECORDS[op].spec(case)
    assert selfcheck.failure(TRITON[op], spec, DEVICE) is None
    careless = replace(TRITON[op], factory=Careless)
    assert "failed its self-check" in selfcheck.failure(careless, spec, DEVICE)


def test_a_gpu_gets_triton_and_prefers_cuda_for_writing_where_it_is_built():
    unbuilt = Device("cuda", unavailable={"cuda": "there was no nvcc"})
    for op, case in CASES:
        assert resolve(KERNELS, RECORDS[op].spec(case), unbuilt).winner.name == "triton"
    assert resolve(KERNELS, KvWriteSpec(FP8), Device("cuda")).winner.name == "cuda"


def test_a_cache_on_triton_leaves_turboquant_writes_to_another_backend():
    cache = vk.PagedKVCache(1, 16, 1, 16, "turboquant_k8v4", BF16, DEVICE, "triton")
    ones = torch.ones(1, 1, 16, dtype=BF16, device=DEVICE)
    cache.write(ones, 2 * ones, [0])
    assert cache.backend == "triton"
    assert torch.equal(vk.paged_attention(ones, cache, [[0]], [1]), 2 * ones)


@pytest.mark.slow
def test_they_compile_without_spills():
    widest = ("rms_norm", RmsNormCase(BF16, 1, 16384, scale=1.0))
    for target, found in launches([*CASES, widest]).items():
        assert [name for name, _ in found] == [op for op, _ in (*CASES, widest)]
        assert [(name, used.scratch) for name, used in found if used.scratch] == [], target
