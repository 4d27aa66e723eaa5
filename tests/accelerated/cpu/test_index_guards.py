"""Indices change between replays of a bound call, so the C++ checks them itself."""

import pytest
import torch

from verikern.accelerated.cpu.call import Call
from verikern.conformance.harness.budget import same_bits
from verikern.conformance.harness.buffers import Buffers
from verikern.conformance.harness.runner import why_not_here
from verikern.conformance.records import RECORDS
from verikern.conformance.records.attention import AttentionCase
from verikern.conformance.records.delta_rule import DeltaRuleCase
from verikern.conformance.records.experts import ExpertsCase
from verikern.conformance.records.kv_write import KvWriteCase
from verikern.conformance.records.rope import RopeCase
from verikern.conformance.records.selective_scan import SelectiveScanCase
from verikern.conformance.records.short_conv import ShortConvCase
from verikern.ops.catalog import CPU, KERNELS
from verikern.reference.formats.kv_layout import KvLayout
from verikern.reference.ops.linear import LinearSpec

BF16 = torch.bfloat16
LAYOUT = KvLayout(16, 2, 32, BF16)
CASES = {
    "experts": ExpertsCase(BF16, tokens=3, experts=4),
    "rope": RopeCase(BF16, 3, 2, 8),  # a table of 50 positions
    "kv_write": KvWriteCase(LAYOUT, 3),  # 32 slots
    "attention": AttentionCase(LAYOUT, (20, 30), (1, 2)),  # 4 blocks, 2 for each sequence
    "short_conv": ShortConvCase(BF16, (1, 2), 8),  # 4 slots
    "delta_rule": DeltaRuleCase(BF16, (1, 2), 8, 8),  # likewise
    "selective_scan": SelectiveScanCase(BF16, (1, 2), 8, 8),
}


def build(op, tier, spec):
    kernel = next(kernel for kernel in KERNELS if kernel.id == f"{op}/{tier}")
    if why := why_not_here(kernel):
        pytest.skip(why)
    return kernel.factory(spec, CPU)


@pytest.mark.parametrize("tier", ["portable", "avx2", "avx512"])
@pytest.mark.parametrize(
    ("op", "name", "bad_values"),
    [
        ("experts", "ids", (4, -2, 2**31 - 1)),
        ("rope", "positions", (50, -1)),
        ("kv_write", "slots", (32, -2, 2**32)),
        ("attention", "block_tables", (4, -1)),
        ("attention", "seq_lens", (33, 1, -1)),
        ("attention", "query_lens", (1, 3, -1)),
        ("short_conv", "loads", (4, -2, 2**31 - 1)),
        ("short_conv", "saves", (4, -2, 2**32)),
        ("short_conv", "query_lens", (1, 3, -1)),
        ("delta_rule", "loads", (4, -2, 2**31 - 1)),
        ("delta_rule", "saves", (4, -2, 2**32)),
        ("delta_rule", "query_lens", (1, 3, -1)),
        ("selective_scan", "loads", (4, -2, 2**31 - 1)),
        ("selective_scan", "saves", (4, -2, 2**32)),
        ("selective_scan", "query_lens", (1, 3, -1)),
    ],
)
def test_a_bad_index_raises_before_anything_is_written(tier, op, name, bad_values):
    record, case = RECORDS[op], CASES[op]
    for bad in bad_values:
        inputs, buffers = record.inputs(case, case.generator()), Buffers(CPU, strided=False)
        inputs[name].view(-1)[-1] = bad
        call = record.bind(build(op, tier, record.spec(case)), case, inputs, buffers)
        buffers.fill()
        before = buffers.outputs()
        with pytest.raises(ValueError, match="out of range"):
            call()
        assert all(same_bits(out, before[key]).all() for key, out in buffers.outputs().items())
        assert list(buffers.damage()) == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": torch.zeros(2, 4, dtype=BF16)}, "x must be"),
        ({"x": torch.zeros(2, 5)}, "x must be"),
        ({"x": torch.zeros(2, 5, dtype=BF16, device="meta")}, "on the CPU"),
        ({"x": torch.zeros(5, 2, dtype=BF16).T}, "each row of x must be contiguous"),
        ({"out": torch.zeros(1, 3, dtype=BF16)}, "out must be"),
        ({"out": torch.zeros(2, 3, dtype=torch.float16)}, "out must be"),
    ],
)
def test_binding_refuses_a_tensor_that_the_kernel_would_overrun(arguments, message):
    good = {"x": torch.zeros(2, 5, dtype=BF16), "out": torch.zeros(2, 3, dtype=BF16)}
    with pytest.raises(ValueError, match=message):
        build("linear", "portable", LinearSpec(5, 3, BF16)).bind(**good | arguments)


@pytest.mark.parametrize(("rows", "first"), [(33, 0), (1, 32), (1, -1)])
def test_loading_refuses_rows_outside_the_weight(rows, first):
    kernel = build("linear", "portable", LinearSpec(5, 32, BF16))
    with pytest.raises(ValueError, match="do not fit"):
        kernel.load(torch.zeros(rows, 5, dtype=BF16), first)


def test_a_call_must_give_exactly_its_structs_fields():
    with pytest.raises(TypeError, match=r"'rounds', 'turns'"):
        Call("vk_portable_ceiling", "CeilingArgs", data=None, result=None, bytes=0, turns=0)
