"""Only a kernel's own states can show that its bits do not depend on where a run is cut."""

import pytest
import torch

from verikern.conformance.harness.runner import Question, why_not_here
from verikern.conformance.records.delta_rule import DeltaRuleCase
from verikern.ops.catalog import CPU, KERNELS

INVARIANT = [k for k in KERNELS if k.op == "delta_rule" and k.invariant and not why_not_here(k)]


@pytest.mark.parametrize("kernel", INVARIANT, ids=lambda kernel: kernel.name)
@pytest.mark.parametrize("value_dim", [128, 171])
def test_chunks_give_the_same_bits(kernel, value_dim):
    question = Question("delta_rule", DeltaRuleCase(torch.bfloat16, (75,), 19, value_dim))
    inputs, op = question.inputs, kernel.factory(question.spec, CPU)
    by_token = [inputs[name] for name in ("query", "key", "value", "a", "b", "z")]
    weights = [inputs[name] for name in ("a_log", "dt_bias", "weight")]

    def run(lengths):
        states, out = inputs["states"][inputs["loads"]], torch.empty_like(inputs["value"])
        for *own, own_out in zip(*(t.split(lengths) for t in (*by_token, out)), strict=True):
            saves = torch.tensor([-1] * (len(own_out) - 1) + [0])
            load, length = torch.tensor([[0], [len(saves)]], dtype=torch.int32)
            op.bind(*own, *weights, states, load, saves, length, own_out)()
        return out, states

    whole = run([75])
    for lengths in ([1] * 75, [7, 33, 1, 34]):
        assert all(map(torch.equal, run(lengths), whole))
