"""Only a kernel's own states can show that its bits do not depend on where a run is cut."""

import pytest
import torch

from verikern.conformance.harness.runner import Question, why_not_here
from verikern.conformance.records.delta_rule import DeltaRuleCase
from verikern.conformance.records.selective_scan import SelectiveScanCase
from verikern.ops.catalog import CPU, KERNELS

#: Each op's case, its arguments that have a row for each token, and its weights.
OPS = {
    "delta_rule": (DeltaRuleCase, "query key value a b z", "a_log dt_bias weight"),
    "selective_scan": (SelectiveScanCase, "x b c dt z", "a_log dt_bias d weight"),
}
INVARIANT = [k for k in KERNELS if k.op in OPS and k.invariant and not why_not_here(k)]


@pytest.mark.parametrize("kernel", INVARIANT, ids=lambda kernel: kernel.id)
@pytest.mark.parametrize("columns", [128, 171])
def test_chunks_give_the_same_bits(kernel, columns):
    case, *names = OPS[kernel.op]
    question = Question(kernel.op, case(torch.bfloat16, (75,), 19, columns))
    inputs, op = question.inputs, kernel.factory(question.spec, CPU)
    by_token, weights = ([inputs[name] for name in some.split()] for some in names)

    def run(lengths):
        states, out = inputs["states"][inputs["loads"]], torch.empty_like(inputs["z"])
        for *own, own_out in zip(*(t.split(lengths) for t in (*by_token, out)), strict=True):
            saves = torch.tensor([-1] * (len(own_out) - 1) + [0])
            load, length = torch.tensor([[0], [len(saves)]], dtype=torch.int32)
            op.bind(*own, *weights, states, load, saves, length, own_out)()
        return out, states

    whole = run([75])
    for lengths in ([1] * 75, [7, 33, 1, 34]):
        assert all(map(torch.equal, run(lengths), whole))
