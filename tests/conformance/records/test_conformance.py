"""Every kernel in the catalog, against its op's record."""

from collections import defaultdict
from itertools import chain
from statistics import median

import pytest
import torch

from verikern.accelerated.triton.kernels import INTERPRETER
from verikern.conformance.harness import suite
from verikern.conformance.harness.runner import Question, ask, why_not_here
from verikern.conformance.records import RECORDS
from verikern.ops.catalog import KERNELS

TIGHT = ("linear", "experts", "route", "rms_norm", "rope", "gate", "attention", "short_conv")
TIGHT += "head_linear", "ungated_experts", "latent_attention", "add", "reweight"


def runnable(op):
    """The interpreter needs too long for whole records; its own tests give it a share."""
    return [k for k in KERNELS if k.op == op and k.name != INTERPRETER and not why_not_here(k)]


def test_every_op_has_a_record():
    assert {kernel.op for kernel in KERNELS} == set(RECORDS)


@pytest.mark.parametrize("op", RECORDS)
def test_an_id_names_one_case_and_is_read_back(op):
    record = RECORDS[op]
    real = *record.large_cases().values(), *record.far_cases().values()
    listed = *record.essential_cases(), *record.cases(), *record.slow_cases()
    cases = *listed, *chain(*map(record.in_each_format, real))
    assert len({case.id for case in cases}) == len(cases)
    assert [RECORDS[op].parse(case.id) for case in cases] == list(cases)


@pytest.mark.parametrize("op", RECORDS)
def test_every_kernel_conforms(op):
    results = suite.run(runnable(op))
    require_conformance(results)
    assert {r.kernel for r in results if r.status == "passed"} == set(runnable(op))
    if op in TIGHT:
        require_a_budget_within_four_times_what_is_lost(op, results)


@pytest.mark.slow
def test_the_interpreted_sampler_conforms():
    (kernel,) = suite.matching([f"sample/{INTERPRETER}"])
    if why := why_not_here(kernel):
        pytest.skip(why)
    require_conformance(suite.run([kernel]))


@pytest.mark.slow
@pytest.mark.parametrize("op", [op for op, record in RECORDS.items() if any(record.slow_cases())])
def test_every_kernel_conforms_in_the_long_tail(op):
    questions = (Question(op, case) for case in RECORDS[op].slow_cases())
    require_conformance([ask(k, question) for question in questions for k in runnable(op)])


def require_conformance(results):
    if failures := [str(failure) for failure in suite.shrunk_failures(results)]:
        pytest.fail("\n".join(failures), pytrace=False)
    assert any(result.status == "passed" for result in results), "every case was refused"


def require_a_budget_within_four_times_what_is_lost(op, results):
    used = defaultdict(list)
    for result in results:
        if result.kernel.backend == "reference":
            used[getattr(RECORDS[op].spec(result.case), "dtype", torch.float32)].append(result.used)
    for dtype, shares in used.items():
        # In fp32 the budget must hold any order of summation, and the reference's is a kind one.
        typical = max if dtype == torch.float32 else median
        assert typical(shares) >= 1 / 4, dtype
