"""The check that every kernel passes before its first use: sound ones do, and wrong ones do not."""

from dataclasses import replace

import pytest
import torch

import verikern as vk
from verikern.conformance.harness.runner import why_not_here
from verikern.conformance.records import RECORDS
from verikern.ops import catalog, definitions, selfcheck
from verikern.ops.definitions import DEFINITIONS, REFERENCE
from verikern.ops.op import Updates, Writes
from verikern.registry import accepts

BF16, CPU = torch.bfloat16, catalog.CPU
LAYOUT = vk.plugin.KvLayout(32, 4, 128, BF16)


SPECS = {op: r.spec(next(iter(r.large_cases().values()))) for op, r in RECORDS.items()} | {
    "linear": vk.plugin.LinearSpec(256, 128, BF16),
    "experts": vk.plugin.ExpertsSpec(8, 256, 128, BF16),
    "sample": vk.plugin.SampleSpec(1000, BF16),
}
SPECS |= {
    op: replace(s, layout=LAYOUT)
    for op, s in SPECS.items()
    if isinstance(getattr(s, "layout", None), type(LAYOUT))
}
#: Each tensor that each op writes.
OUTPUTS = [
    (name, output)
    for name, op in DEFINITIONS.items()
    for output in op.named(op.operands, Writes, Updates) or [None]
]


def offer(monkeypatch, op, factory, *limits):
    kernel = vk.Kernel(op, "cuda", "offered", factory, limits=limits, evidence="hardware")
    monkeypatch.setattr(catalog, "KERNELS", (kernel, *catalog.KERNELS))  # it ranks first
    return kernel


def spoilt(op, output, spoil):
    class Spoilt(REFERENCE[op].factory):
        def bind(self, *args):
            right = super().bind(*args)
            out = DEFINITIONS[op].signature.bind(*args).arguments.get(output)
            return lambda: (right(), out is None or spoil(out))

        def sample(self, logits, rows):
            output = super().sample(logits, rows)
            for entry in output.logprobs[0].values():
                entry.logprob = torch.nan
            return output

    return Spoilt


def poison_one(out):
    """As any float, these bytes are NaN."""
    out[(0,) * (out.dim() - 1)].view(torch.uint8)[:4] = 0xFF


@pytest.mark.parametrize(("op", "output"), OUTPUTS)
def test_a_kernel_that_gives_nan_in_any_output_is_not_used(monkeypatch, op, output):
    kernel = offer(monkeypatch, op, spoilt(op, output, poison_one))
    assert catalog.select(SPECS[op]).winner != kernel
    assert "offered" in vk.notices()[0] and "failed its self-check" in vk.notices()[0]


@pytest.mark.parametrize(
    ("op", "output"),
    [each for each in OUTPUTS if each[0] in ("quantize", "kv_copy", "kv_export", "kv_import")],
)
def test_bytes_must_be_exact(monkeypatch, op, output):
    kernel = offer(
        monkeypatch,
        op,
        spoilt(op, output, lambda out: out.view(torch.uint8)[..., ::2].bitwise_xor_(1)),
    )
    assert catalog.select(SPECS[op]).winner != kernel


def test_the_quantizer_for_another_device_is_checked_too(monkeypatch):
    kernel = offer(monkeypatch, "quantize", spoilt("quantize", "codes", poison_one))
    assert catalog.best_on_cpu(SPECS["quantize"]) != kernel


def test_a_rope_with_a_short_table_is_not_used(monkeypatch):
    class Short(definitions.RopeKernel):
        def bind(self, x, positions, *rest):
            return super().bind(x, positions % 256, *rest)

    kernel = offer(monkeypatch, "rope", Short)
    assert catalog.select(SPECS["rope"]).winner != kernel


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
    assert catalog.select(SPECS[op]).winner == kernel
    assert tried and all(accepts(kernel, spec) for spec in tried)


@pytest.mark.parametrize("op", REFERENCE)
def test_it_leaves_the_global_generator_as_it_was(monkeypatch, op):
    def draws(spec, device):
        torch.rand(1)
        return REFERENCE[op].factory(spec, device)

    kernel, before = offer(monkeypatch, op, draws), torch.get_rng_state()
    assert catalog.select(SPECS[op]).winner == kernel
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
            assert selfcheck.failure(unchecked, SPECS[op], CPU) is None
    finally:
        torch.set_default_dtype(torch.float32)
