"""Triton's short convolution: on a GPU if there is one, and otherwise in the interpreter."""

import pytest
import torch
from triton_launches import launches

from verikern.conformance.harness import suite
from verikern.conformance.harness.buffers import Buffers
from verikern.conformance.harness.runner import Question, check, device_for, why_not_here
from verikern.conformance.records.short_conv import ShortConvCase
from verikern.ops import selfcheck

BF16, FP16 = torch.bfloat16, torch.float16
_NAME = "triton" if torch.cuda.is_available() else "triton_interpreter"
(KERNEL,) = suite.matching([f"short_conv/{_NAME}"])
DEVICE = device_for(KERNEL)
CASES = [
    ShortConvCase(BF16, (1, 2, 7, 11, 1), 264),
    ShortConvCase(FP16, (9, 0, 1, 5), 5, taps=4, bias=True, use="overwrites", strided=True),
    ShortConvCase(BF16, (9, 1), 7, taps=4, in_gate=False, out_gate=False, silu=True),
]
SMALL = ShortConvCase(BF16, (3, 1, 4), 8)

pytestmark = pytest.mark.skipif(bool(why_not_here(KERNEL)), reason=why_not_here(KERNEL))


def outputs_of(question, **changed):
    buffers, kernel = Buffers(DEVICE, strided=False), KERNEL.factory(question.spec, DEVICE)
    call = question.record.bind(kernel, question.case, question.inputs | changed, buffers)
    buffers.fill()
    call()
    outputs = buffers.outputs()
    assert list(buffers.damage()) == []
    return outputs


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.id)
def test_it_conforms(case):
    result = check(KERNEL, case)
    assert result.status == "passed", str(result)


def test_it_passes_its_self_check():
    assert selfcheck.failure(KERNEL, Question("short_conv", SMALL).spec, DEVICE) is None


@pytest.mark.slow
@pytest.mark.skipif(DEVICE.type == "cuda", reason="tests/conformance has a GPU's kernels")
def test_the_whole_record_conforms_in_the_interpreter():
    results = suite.run([KERNEL])
    assert [str(result) for result in results if result.status == "failed"] == []
    assert any(result.status == "passed" for result in results)


@pytest.mark.parametrize("slot", [100, -2, 2**62])
def test_a_save_outside_the_states_is_skipped(slot):
    question = Question("short_conv", SMALL)
    saves = question.inputs["saves"]
    assert not question.judge(outputs_of(question, saves=saves.where(saves >= 0, slot)))[1]


@pytest.mark.parametrize("slot", [100, -2, 2**31 - 1])
def test_a_load_from_outside_the_states_spoils_only_the_tokens_that_see_it(slot):
    question = Question("short_conv", SMALL)
    loads = question.inputs["loads"].index_fill(0, torch.tensor(0), slot)
    out = outputs_of(question, loads=loads)["out"]
    assert out[:2].isnan().all() and (question.expected["out"].used(out)[2:] <= 1).all()


@pytest.mark.parametrize(("last", "reached"), [(0, 4), (-5, 4), (3, 7), (2**31 - 1, 8)])
def test_only_the_tokens_that_both_the_lengths_and_the_tensors_have_are_written(last, reached):
    question = Question("short_conv", SMALL)
    out = outputs_of(question, query_lens=torch.tensor([3, 1, last], dtype=torch.int32))["out"]
    assert (question.expected["out"].used(out)[:reached] <= 1).all()
    assert (out[reached:].view(torch.int16) == -1).all()


def test_a_tensor_of_the_wrong_dtype_is_refused_when_it_is_bound():
    question = Question("short_conv", CASES[1])
    for name, tensor in question.inputs.items():
        with pytest.raises(ValueError, match=f"{name} must be torch"):
            outputs_of(question, **{name: tensor.double()})


@pytest.mark.slow
def test_it_compiles_without_spills():
    cases = *CASES, ShortConvCase(BF16, (1,), 2048), ShortConvCase(BF16, (9,), 2048, 8, True)
    for target, found in launches([("short_conv", case) for case in cases]).items():
        assert [(name, used.scratch) for name, used in found] == [("short_conv", 0)] * 5, target
