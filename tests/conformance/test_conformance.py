"""Every kernel in the catalog, against its op's record."""

import pytest

from verikern.accelerated.triton.kernels import INTERPRETER
from verikern.conformance.records import RECORDS
from verikern.conformance.runner import check, check_kernel, why_not_here
from verikern.ops.catalog import KERNELS

# The interpreter needs too long for this whole record; tests/attention/ gives it a share.
IN_FULL = [kernel for kernel in KERNELS if kernel.id != f"attention/{INTERPRETER}"]


def test_every_op_has_a_record():
    assert {kernel.op for kernel in KERNELS} == set(RECORDS)


@pytest.mark.parametrize("op", RECORDS)
def test_an_id_names_one_case(op):
    ids = [case.id for case in (*RECORDS[op].cases(), *RECORDS[op].slow_cases())]
    assert len(set(ids)) == len(ids)


@pytest.mark.parametrize(
    "kernel",
    [
        pytest.param(k, id=k.id, marks=[pytest.mark.slow] if k.name == INTERPRETER else [])
        for k in IN_FULL
    ],
)
def test_kernel_conforms(kernel):
    require_conformance(kernel, check_kernel(kernel))


@pytest.mark.slow
@pytest.mark.parametrize(
    "kernel", [k for k in IN_FULL if any(RECORDS[k.op].slow_cases())], ids=lambda kernel: kernel.id
)
def test_kernel_conforms_in_the_long_tail(kernel):
    require_conformance(kernel, (check(kernel, case) for case in RECORDS[kernel.op].slow_cases()))


def require_conformance(kernel, results):
    if why := why_not_here(kernel):
        pytest.skip(f"{kernel.id}: {why}")
    results = list(results)
    if failures := [str(result) for result in results if result.status == "failed"]:
        pytest.fail("\n".join(failures), pytrace=False)
    assert any(result.status == "passed" for result in results), "it refused every case"
