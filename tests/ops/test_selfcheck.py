"""The check that every kernel passes before its first use: sound ones do, and wrong ones do not."""

from dataclasses import replace

import pytest
import torch

import verikern as vk
from verikern.conformance.harness.runner import why_not_here
from verikern.conformance.records import RECORDS
from verikern.ops import catalog, definitions, selfcheck
from verikern.ops.definitions import REFERENCE
from verikern.reference.formats.kv_layout import KvLayout
from verikern.reference.ops.attention import AttentionSpec, KvWriteSpec
from verikern.reference.ops.experts import ExpertsSpec
from verikern.reference.ops.kv_moves import KvCopySpec, KvExportSpec, KvGatherSpec, KvImportSpec
from verikern.reference.ops.linear import LinearSpec
from verikern.reference.ops.quantize import QuantizeSpec
from verikern.reference.ops.rms_norm import RmsNormSpec
from verikern.reference.ops.rope import RopeSpec
from verikern.reference.ops.route import RouteSpec
from verikern.reference.ops.sample import SampleSpec
from verikern.registry import accepts

BF16, CPU = torch.bfloat16, catalog.CPU
LAYOUT = KvLayout(32, 4, 128, BF16)
#: A call of each op, and the place of an output among the arguments of its `bind`.
CALLS = {
    "linear": (LinearSpec(256, 128, BF16), 1),
    "experts": (ExpertsSpec(8, 256, 128, BF16), 3),
    "quantize": (QuantizeSpec("int4"), 1),
    "route": (RouteSpec(8, 2, True), 2),
    "rms_norm": (RmsNormSpec(64, 1e-6, BF16), 2),
    "rope": (RopeSpec(64, BF16), 0),
    "kv_write": (KvWriteSpec(LAYOUT), 3),
    "attention": (AttentionSpec(LAYOUT), 5),
    "sample": (SampleSpec(1000, BF16), None),
    "kv_gather": (KvGatherSpec(LAYOUT), 2),
    "kv_copy": (KvCopySpec(LAYOUT), 0),
    "kv_export": (KvExportSpec(LAYOUT), 2),
    "kv_import": (KvImportSpec(LAYOUT), 0),
}


def offer(monkeypatch, op, factory, *limits):
    kernel = vk.Kernel(op, "cuda", "offered", factory, limits=limits, evidence="hardware")
    monkeypatch.setattr(catalog, "KERNELS", (kernel, *catalog.KERNELS))  # it ranks first
    return kernel


def spoilt(op, spoil):
    class Spoilt(REFERENCE[op].factory):
        def bind(self, *args):
            right = super().bind(*args)
            return lambda: (right(), spoil(args[CALLS[op][1]]))

        def sample(self, logits, rows):
            output = super().sample(logits, rows)
            for entry in output.logprobs[0].values():
                entry.logprob = torch.nan
            return output

    return Spoilt


def poison_one(out):
    """As any float, these bytes are NaN."""
    out[(0,) * (out.dim() - 1)].view(torch.uint8)[:4] = 0xFF


@pytest.mark.parametrize("op", REFERENCE)
def test_a_kernel_of_any_op_that_gives_nan_is_not_used(monkeypatch, op):
    kernel = offer(monkeypatch, op, spoilt(op, poison_one))
    assert catalog.select(CALLS[op][0]).winner != kernel
    assert "offered" in vk.notices()[0] and "failed its self-check" in vk.notices()[0]


@pytest.mark.parametrize("op", ["quantize", "kv_copy", "kv_export", "kv_import"])
def test_bytes_must_be_exact(monkeypatch, op):
    kernel = offer(monkeypatch, op, spoilt(op, lambda out: out.bitwise_xor_(1)))
    assert catalog.select(CALLS[op][0]).winner != kernel


def test_the_quantizer_for_another_device_is_checked_too(monkeypatch):
    kernel = offer(monkeypatch, "quantize", spoilt("quantize", poison_one))
    assert catalog.best_on_cpu(CALLS["quantize"][0]) != kernel


def test_a_rope_with_a_short_table_is_not_used(monkeypatch):
    class Short(definitions.RopeKernel):
        def bind(self, x, positions, *rest):
            return super().bind(x, positions % 256, *rest)

    kernel = offer(monkeypatch, "rope", Short)
    assert catalog.select(CALLS["rope"][0]).winner != kernel


@pytest.mark.parametrize(
    ("op", "limits"),
    [
        ("linear", [vk.MultipleOf("in_features", 64), vk.OneOf("out_features", (128, 4096))]),
        ("experts", [vk.MultipleOf("experts", 8), vk.MultipleOf("intermediate", 128)]),
        ("sample", [vk.AtMost("vocab_size", 1000)]),
        ("kv_write", [vk.MultipleOf("head_dim", 32)]),
        ("kv_copy", [vk.OneOf("head_dim", (128,))]),
        ("attention", [vk.OneOf("layout", (LAYOUT,))]),
    ],
)
def test_a_kernel_is_checked_within_its_limits(monkeypatch, op, limits):
    tried = []

    def factory(spec, device):
        tried.append(spec)
        return REFERENCE[op].factory(spec, device)

    kernel = offer(monkeypatch, op, factory, *limits)
    assert catalog.select(CALLS[op][0]).winner == kernel
    assert tried and all(accepts(kernel, spec) for spec in tried)


@pytest.mark.parametrize("op", REFERENCE)
def test_it_leaves_the_global_generator_as_it_was(monkeypatch, op):
    def draws(spec, device):
        torch.rand(1)
        return REFERENCE[op].factory(spec, device)

    kernel, before = offer(monkeypatch, op, draws), torch.get_rng_state()
    assert catalog.select(CALLS[op][0]).winner == kernel
    assert torch.equal(torch.get_rng_state(), before)


def native(op):
    tiers = (k for k in catalog.KERNELS if k.op == op and k.device_type == "cpu")
    return [k for k in tiers if k.backend != "triton" and not why_not_here(k)]


@pytest.mark.parametrize("op", catalog.OPS)
def test_our_kernels_pass_in_every_format_and_at_odd_sizes(op):
    specs = dict.fromkeys(map(RECORDS[op].spec, RECORDS[op].cases()))
    pairs = [(kernel, spec) for kernel in native(op) for spec in specs if accepts(kernel, spec)]
    assert pairs
    assert [(k.id, spec) for k, spec in pairs if selfcheck.failure(k, spec, CPU)] == []


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
@pytest.mark.parametrize("op", catalog.OPS)
def test_the_callers_defaults_do_not_fail_it(op, dtype):
    unchecked = replace(native(op)[0], name=f"under {dtype}")
    torch.set_default_dtype(dtype)
    try:
        with torch.device("meta"), torch.autocast("cpu"), torch.inference_mode():
            assert selfcheck.failure(unchecked, CALLS[op][0], CPU) is None
    finally:
        torch.set_default_dtype(torch.float32)
