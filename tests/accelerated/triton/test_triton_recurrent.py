"""Triton's delta rule and scan: on a GPU if there is one, and otherwise in the interpreter."""

import pytest
import torch
from triton_launches import launches

from verikern.conformance.harness import suite
from verikern.conformance.harness.buffers import Buffers
from verikern.conformance.harness.runner import Question, check, device_for, why_not_here
from verikern.conformance.records.delta_rule import DeltaRuleCase
from verikern.conformance.records.selective_scan import SelectiveScanCase
from verikern.ops import selfcheck

BF16, FP16 = torch.bfloat16, torch.float16
_NAME = "triton" if torch.cuda.is_available() else "triton_interpreter"
CASES = {
    "delta_rule": [
        DeltaRuleCase(BF16, (1, 2, 4), 12, 20, key_heads=2),
        DeltaRuleCase(FP16, (6, 0, 1, 2), 5, 3, group=1, use="overwrites", strided=True),
    ],
    "selective_scan": [
        SelectiveScanCase(BF16, (1, 2, 4), 12, 20, groups=2, min_step=0.3, max_step=1.1),
        SelectiveScanCase(FP16, (6, 0, 1, 2), 5, 3, group=1, use="overwrites", strided=True),
    ],
}
SMALL = {
    "delta_rule": DeltaRuleCase(BF16, (2, 1, 2), 4, 8, group=1),
    "selective_scan": SelectiveScanCase(BF16, (2, 1, 2), 4, 8, group=1),
}
KERNELS = {op: suite.matching([f"{op}/{_NAME}"])[0] for op in CASES}
DEVICE = device_for(KERNELS["delta_rule"])

pytestmark = [
    pytest.mark.skipif(bool(why := why_not_here(KERNELS["delta_rule"])), reason=why),
    pytest.mark.parametrize("op", KERNELS),
]


def outputs_of(op, question, **changed):
    buffers, kernel = Buffers(DEVICE, strided=False), KERNELS[op].factory(question.spec, DEVICE)
    call = question.record.bind(kernel, question.case, question.inputs | changed, buffers)
    buffers.fill()
    call()
    outputs = buffers.outputs()
    assert list(buffers.damage()) == []
    return outputs


def test_it_conforms(op):
    for case in CASES[op]:
        result = check(KERNELS[op], case)
        assert result.status == "passed", str(result)


def test_it_passes_its_self_check(op):
    assert selfcheck.failure(KERNELS[op], Question(op, SMALL[op]).spec, DEVICE) is None


@pytest.mark.slow
@pytest.mark.skipif(DEVICE.type == "cuda", reason="tests/conformance has a GPU's kernels")
def test_the_whole_record_conforms_in_the_interpreter(op):
    results = suite.run([KERNELS[op]])
    assert [str(result) for result in results if result.status == "failed"] == []
    assert any(result.status == "passed" for result in results)


@pytest.mark.parametrize("slot", [100, -2, 2**62])
def test_a_save_outside_the_states_is_skipped(op, slot):
    question = Question(op, SMALL[op])
    saves = question.inputs["saves"]
    assert not question.judge(outputs_of(op, question, saves=saves.where(saves >= 0, slot)))[1]


@pytest.mark.parametrize("slot", [100, -2, 2**31 - 1])
def test_a_load_from_outside_the_states_spoils_only_its_sequence(op, slot):
    question = Question(op, SMALL[op])
    loads = question.inputs["loads"].index_fill(0, torch.tensor(0), slot)
    out = outputs_of(op, question, loads=loads)["out"]
    assert out[:2].isnan().all() and (question.expected["out"].used(out)[2:] <= 1).all()


@pytest.mark.parametrize(("last", "reached"), [(-5, 3), (1, 4), (2**31 - 1, 5)])
def test_only_the_tokens_that_both_the_lengths_and_the_tensors_have_are_run(op, last, reached):
    question = Question(op, SMALL[op])
    out = outputs_of(op, question, query_lens=torch.tensor([2, 1, last], dtype=torch.int32))["out"]
    assert (question.expected["out"].used(out)[:reached] <= 1).all()
    rest = out[reached:]  # the scan's norm writes zeros there
    assert (rest.view(torch.int16) == -1 if op == "delta_rule" else rest == 0).all()


def test_a_tensor_of_the_wrong_dtype_is_refused_when_it_is_bound(op):
    question = Question(op, SMALL[op])
    for name, tensor in question.inputs.items():
        with pytest.raises(ValueError, match=f"{name} must be torch"):
            outputs_of(op, question, **{name: tensor.double()})


@pytest.mark.slow
def test_it_compiles_without_spills(op):
    real, names = {
        "delta_rule": (DeltaRuleCase(BF16, (9,), 128, 128, key_heads=16), [op]),
        "selective_scan": (SelectiveScanCase(BF16, (9,), 128, 64, group=48), [op, "norm_by_group"]),
    }[op]
    for target, found in launches([(op, CASES[op][1]), (op, real)]).items():
        expected = [(name, 0) for name in names] * 2
        assert [(name, used.scratch) for name, used in found] == expected, target
