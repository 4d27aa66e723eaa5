"""The checks can fail: each kernel here is the reference with one fault."""

import ctypes
import faulthandler
import os
import re
import signal
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

from verikern.cli.main import main
from verikern.conformance.harness.runner import check
from verikern.conformance.harness.sampled import sampled
from verikern.conformance.records import RECORDS
from verikern.ops import definitions
from verikern.ops.definitions import REFERENCE
from verikern.reference.formats import kv_codecs
from verikern.reference.formats.turboquant import rotation
from verikern.reference.formats.weight_formats import QuantizedWeight, WeightFormat
from verikern.reference.ops.activation import ClampedSwiGLU
from verikern.reference.ops.quantize import CANDIDATES
from verikern.reference.sampling.processors import masked
from verikern.registry import Kernel, OneOf, thread_count

INACCURATE = "error budget|is wrong"
FAULTS = {}


def fault(op, symptom, invariant=False):
    """Enrols `body(right, *arguments of bind)`, where `right` runs the reference on arguments."""

    def enrol(body):
        def factory(spec, device):
            kernel = REFERENCE[op].factory(spec, device)
            bind = kernel.bind
            kernel.bind = lambda *args: lambda: body(lambda *changed: bind(*changed)(), *args)
            return kernel

        limits = (
            ()
            if op in ("route", "reweight", "softcap", "repack")
            else (OneOf("dtype", (torch.bfloat16,)),)
        )
        wrong = Kernel(op, "portable", body.__name__, factory, limits=limits, invariant=invariant)
        FAULTS[body.__name__] = wrong, symptom
        return body

    return enrol


@fault("linear", INACCURATE)
def drops_the_odd_last_depth(right, x, out, scale):
    x = x.clone()
    x[:, x.shape[1] // 2 * 2 :] = 0
    right(x, out, scale)


@fault("linear", INACCURATE)
def skips_the_row_after_a_block(right, x, out, scale):
    right(x[:48], out[:48], scale)
    right(x[49:], out[49:], scale)


@fault("linear", "error budget")
def truncates(right, x, out, scale):
    wide = torch.empty(out.shape)
    right(x, wide, scale)
    if out.dtype != torch.float32:
        wide.view(torch.int32).bitwise_and_(-1 << 16)
    out.copy_(wide)


@fault("linear", "error budget")
def rounds_an_fp32_result(right, x, out, scale):
    right(x, out, scale)
    out.copy_(out.half())


@fault("linear", "error budget")
def adds_biased_noise(right, x, out, scale):
    """Up to one unit in the last place, and always upwards."""
    wide = torch.empty(out.shape)
    right(x, wide, scale)
    noise = torch.rand(out.shape, generator=torch.Generator().manual_seed(0))
    out.copy_(wide + noise * wide.abs() * torch.finfo(out.dtype).eps)


@fault("linear", "bytes outside out")
def writes_past_the_end(right, x, out, scale):
    right(x, out, scale)
    out.as_strided((1,), (1,), out.storage_offset() + len(out) * out.stride(0)).zero_()


@fault("linear", "input x was changed")
def scribbles_on_its_input(right, x, out, scale):
    right(x, out, scale)
    x.neg_()


@fault("linear", "is wrong")
def ignores_the_row_stride(right, x, out, scale):
    right(x.as_strided(x.shape, (x.shape[1], 1)), out, scale)


@fault("linear", "is wrong")
def adds_to_its_output(right, x, out, scale):
    before = out.clone()
    right(x, out, scale)
    out += 0 * before


@fault("gate", "error budget")
def rounds_the_sigmoid(right, x, gate):
    x *= gate.sigmoid()


@fault("gate", INACCURATE)
def gates_by_silu(right, x, gate):
    right(x, gate)
    x *= gate


@fault("gate", INACCURATE)
def takes_gelu_for_the_sigmoid(right, x, gate):
    x.copy_(x * gate.float().sigmoid())


@fault("add", "of total is")
def keeps_the_total_in_bf16(right, x, total, *rest):
    right(x, total, *rest)
    total.copy_(total.bfloat16())


@fault("add", INACCURATE)
def applies_the_gain_to_the_term_alone(right, x, total, out, scale, gain):
    right(x, total, out, scale * gain, 1.0)


@fault("repack", "is wrong")
def keeps_the_files_order(right, blocks, codes):
    codes.copy_(blocks[:, -codes.shape[1] :])


@fault("softcap", "error budget")
def clamps(right, x, cap):
    x.clamp_(-cap, cap)


@fault("softcap", "is wrong")
def overflows(right, x, cap):
    grown = (2 * x.double() / cap).exp()
    x.copy_(cap * (grown - 1) / (grown + 1))


@fault("reweight", "error budget")
def takes_id_minus_one_for_the_last(right, ids, weights, gains):
    right(ids % len(gains), weights, gains)


@fault("head_linear", INACCURATE)
def gives_each_head_the_first_input(right, x, out):
    right(x[:, :1].expand_as(x), out)


@fault("ungated_experts", INACCURATE)
def squares_the_negative_side(right, x, *rest):
    right(-x, *rest)


@fault("latent_attention", INACCURATE)
def forgets_the_rope_part(right, query, rope_query, *rest):
    right(query, 0 * rope_query, *rest)


@fault("latent_attention", INACCURATE)
def scales_by_the_rank(right, query, *rest):
    right(query, *rest[:-1], query.shape[-1] ** -0.5)


@fault("latent_write", "of pages is wrong")
def writes_a_latent_to_slot_minus_one(right, latent, slots, pages):
    right(latent, slots.clamp(min=0), pages)


@fault("linear", "raised")
def cannot_take_no_tokens(right, x, out, scale):
    x.max()
    right(x, out, scale)


@fault("experts", INACCURATE)
def takes_id_minus_one_for_zero(right, x, ids, weights, out):
    right(x, ids.clamp(min=0), weights.nan_to_num(1.0), out)


@fault("experts", "error budget")
def is_two_percent_high(right, x, ids, weights, out):
    right(x, ids, weights * 1.02, out)


@fault("route", "of ids is wrong")
def gives_ties_to_the_highest_id(right, logits, ids, weights):
    right(logits.flip(1), ids, weights)
    ids.copy_(logits.shape[1] - 1 - ids)


@fault("rms_norm", INACCURATE)
def keeps_the_residual_in_bf16(right, x, weight, out, residual=None, scale=1.0):
    right(x, weight, out, residual, scale)
    if residual is not None:
        residual.copy_(residual.bfloat16())


@fault("rope", "error budget")
def rounds_its_table(right, x, positions, table):
    right(x, positions, table.to(x.dtype))


@fault("kv_write", "of pages is wrong")
def writes_slot_minus_one(right, key, value, slots, pages):
    right(key, value, slots.clamp(min=0), pages)


@fault("kv_write", "of pages is wrong|bytes outside pages")
def ignores_the_page_stride(right, key, value, slots, pages):
    right(key, value, slots, pages.as_strided(pages.shape, (pages.shape[1], 1)))


@fault("kv_write", "of pages is wrong")
def takes_infinity_for_nan(right, key, value, slots, pages):
    right(key, value.where(value.isfinite(), torch.nan), slots, pages)


@fault("attention", INACCURATE)
def has_a_short_window(right, *args):
    *tensors, scale, window, sinks = args
    right(*tensors, scale, window and max(1, window - 1), sinks)


@fault("attention", INACCURATE)
def forgets_the_sinks(right, *args):
    right(*args[:-1], None)


def rope_with_signed_zeros(right, x, positions, table, negative):
    """The values are right either way, so only a comparison of bits can object."""
    for token in range(len(x)):
        right(x[token : token + 1], positions[token : token + 1], table)
    x[x == 0] = -0.0 if negative else 0.0


@fault("rope", "differs between 1 and", invariant=True)
def varies_with_the_threads(right, x, positions, table):
    rope_with_signed_zeros(right, x, positions, table, thread_count() > 1)


@fault("rope", "apart from the batch", invariant=True)
def varies_with_the_batch(right, x, positions, table):
    rope_with_signed_zeros(right, x, positions, table, len(x) > 10)


@fault("short_conv", INACCURATE)
def takes_the_taps_newest_first(right, x, in_gate, out_gate, weight, *rest):
    right(x, in_gate, out_gate, weight.flip(0), *rest)


@fault("short_conv", INACCURATE)
def rounds_the_gated_input(right, x, in_gate, *rest):
    right(x if in_gate is None else x * in_gate, None, *rest)


@fault("short_conv", "of states is")
def keeps_the_states_in_bf16(right, *args):
    right(*args)
    states = args[5]
    states.copy_(states.where(states.isnan(), states.bfloat16()))


@fault("short_conv", INACCURATE)
def takes_load_minus_one_for_zero(right, *args):
    right(*args[:6], args[6].clamp(min=0), *args[7:])


@fault("short_conv", INACCURATE)
def ignores_the_stride_of_the_loads(right, *args):
    right(*args[:6], args[6].as_strided(args[6].shape, (1,)), *args[7:])


@fault("short_conv", INACCURATE)
def saves_before_it_loads(right, *args):
    right(*args)
    right(*args)


@fault("short_conv", "of states is")
def saves_only_at_the_end_of_a_run(right, *args):
    *rest, saves, query_lens, out = args
    last = torch.isin(torch.arange(len(saves)), query_lens.cumsum(0) - 1)
    right(*rest, saves.where(last, -1), query_lens, out)


@fault("short_conv", "apart from the batch", invariant=True)
def varies_with_the_chunks(right, *args):
    right(*args)
    out = args[-1]
    out[out == 0] = -0.0 if len(out) > 10 else 0.0


@fault("delta_rule", INACCURATE)
def swaps_the_gates(right, query, key, value, a, b, *rest):
    right(query, key, value, b, a, *rest)


@fault("delta_rule", INACCURATE)
def takes_the_key_heads_in_reverse(right, query, key, *rest):
    right(query.flip(1), key.flip(1), *rest)


@fault("delta_rule", INACCURATE)
def rounds_the_keys_of_length_one(right, query, key, *rest):
    right(query, torch.nn.functional.normalize(key.float(), dim=-1).to(key.dtype), *rest)


@fault("delta_rule", INACCURATE)
def rounds_a_log(right, *args):
    right(*args[:6], args[6].half().float(), *args[7:])


@fault("delta_rule", "of states is")
def keeps_the_matrices_in_fp16(right, *args):
    right(*args)
    states = args[9]
    states.copy_(states.where(states.isnan(), states.half()))


@fault("delta_rule", INACCURATE)
def starts_from_slot_zero(right, *args):
    right(*args[:10], args[10].clamp(min=0), *args[11:])


@fault("delta_rule", "of states is")
def leaves_no_snapshots(right, *args):
    saves_only_at_the_end_of_a_run(right, *args)


@fault("delta_rule", "apart from the batch", invariant=True)
def varies_with_the_tokens(right, *args):
    right(*args)
    out = args[-1]
    out[out == 0] = -0.0 if len(out) > 10 else 0.0


@fault("selective_scan", INACCURATE)
def swaps_b_and_c(right, x, b, c, *rest):
    right(x, c, b, *rest)


@fault("selective_scan", INACCURATE)
def takes_the_groups_in_reverse(right, x, b, c, *rest):
    right(x, b.flip(1), c.flip(1), *rest)


@fault("selective_scan", INACCURATE)
def rounds_the_bias_of_the_step(right, *args):
    right(*args[:6], args[6].half().float(), *args[7:])


@fault("selective_scan", INACCURATE)
def forgets_d(right, *args):
    right(*args[:7], 0 * args[7], *args[8:])


@fault("selective_scan", INACCURATE)
def gives_every_head_the_first_gains(right, *args):
    right(*args[:8], args[8][:1].expand_as(args[8]).contiguous(), *args[9:])


@fault("selective_scan", "of states is")
def scans_in_fp16(right, *args):
    keeps_the_matrices_in_fp16(right, *args)


@fault("selective_scan", INACCURATE)
def scans_from_slot_zero(right, *args):
    starts_from_slot_zero(right, *args)


@fault("selective_scan", "of states is")
def scans_without_snapshots(right, *args):
    saves_only_at_the_end_of_a_run(right, *args)


@fault("selective_scan", "apart from the batch", invariant=True)
def scans_differently_in_a_batch(right, *args):
    varies_with_the_tokens(right, *args)


def first_failure(kernel):
    """Among the cases of a default run."""
    results = (check(kernel, case) for case in sampled(RECORDS[kernel.op]))
    return next((result for result in results if result.status == "failed"), None)


@pytest.mark.parametrize("name", FAULTS)
def test_the_fault_is_caught(name):
    kernel, symptom = FAULTS[name]
    failure = first_failure(kernel)
    assert failure is not None
    assert any(words in failure.reason for words in symptom.split("|")), failure.reason


def test_a_kernel_that_reads_its_input_when_bound_is_caught():
    class Eager(definitions.RopeKernel):
        def bind(self, x, positions, table):
            return super().bind(x, positions, table.clone())

    assert "is wrong" in first_failure(replace(REFERENCE["rope"], factory=Eager)).reason


@pytest.mark.parametrize("op", ["kv_write", "attention"])
def test_a_kernel_that_forgets_the_fp8_scales_is_caught(op):
    def unscaled(spec, device):
        layout = replace(spec.layout, format=spec.layout.format.scaled(1.0, 1.0))
        return REFERENCE[op].factory(replace(spec, layout=layout), device)

    kernel = replace(REFERENCE[op], factory=unscaled, limits=(OneOf("format", ("fp8",)),))
    assert first_failure(kernel) is not None


@pytest.mark.parametrize("op", ["kv_write", "attention"])
def test_a_rotation_as_coarse_as_fp16_is_caught(op):
    class Coarse(REFERENCE[op].factory):
        def bind(self, *args):
            rounded = mock.patch.object(
                kv_codecs, "rotation", lambda n: rotation(n).half().double()
            )
            return rounded(super().bind(*args))

    limits = (OneOf("format", ("turboquant_4bit_nc",)),)
    kernel, record = replace(REFERENCE[op], factory=Coarse, limits=limits), RECORDS[op]
    cases = (*record.cases(), *record.slow_cases())
    assert any(check(kernel, case).status == "failed" for case in cases)


def test_a_router_that_ignores_its_least_total_is_caught():
    def factory(spec, device):
        grouping = spec.grouping and replace(spec.grouping, least_total=1e-20)
        return definitions.RouteKernel(replace(spec, grouping=grouping), device)

    assert first_failure(replace(REFERENCE["route"], factory=factory)) is not None


@pytest.mark.parametrize(
    ("op", "change"),
    [
        ("short_conv", {"silu": False}),
        ("delta_rule", {"eps": 1e-6}),
        ("selective_scan", {"eps": 1e-5}),
        ("selective_scan", {"min_step": 0.0}),
        ("selective_scan", {"max_step": None}),
    ],
)
def test_a_recurrent_kernel_that_ignores_part_of_its_spec_is_caught(op, change):
    def factory(spec, device):
        return REFERENCE[op].factory(replace(spec, **change), device)

    assert first_failure(replace(REFERENCE[op], factory=factory)) is not None


@pytest.mark.parametrize(("further", "status"), [(0, 0), (1, -signal.SIGSEGV)])
def test_reading_one_index_too_many_ends_the_process(further, status):
    class Curious(definitions.RopeKernel):
        def bind(self, x, positions, *rest):
            ctypes.string_at(positions.data_ptr(), positions.nbytes + further)
            return super().bind(x, positions, *rest)

    if not (child := os.fork()):
        faulthandler.disable()
        os._exit(first_failure(replace(REFERENCE["rope"], factory=Curious)) is not None)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == status


def test_running_no_case_is_not_a_success():
    assert main(["conform", "linear/reference", "--case", "no such case"]) == 1


def with_wrong_weights(op, change, *formats):
    """The reference, given each quantized weight through `change`."""

    class Wrong(REFERENCE[op].factory):
        def load(self, *args):
            super().load(*(change(a) if isinstance(a, QuantizedWeight) else a for a in args))

    return replace(REFERENCE[op], factory=Wrong, limits=(OneOf("quantization", formats),))


def swapped_nibbles(w):
    return replace(w, codes=w.codes << 4 | w.codes >> 4)


def scales_of_the_next_group(w):
    return replace(w, scales=w.scales.roll(1, -1))


def no_zero_points(w):
    return replace(w, zeros=None if w.zeros is None else torch.full_like(w.zeros, 8))


def scales_rounded_to_bf16(w):
    return replace(w, scales=w.scales.bfloat16().to(w.scales.dtype))


def flushed_subnormals(w):
    return replace(w, codes=w.codes.masked_fill(w.codes & 0x78 == 0, 0))


def no_subminimums(w):
    return replace(w, subminimums=torch.ones_like(w.subminimums))


def one_subscale_for_32_weights(w):
    firsts = torch.arange(w.subscales.shape[-1]) // 2 * 2
    return replace(w, subscales=w.subscales[..., firsts])


def unsigned_subscales(w):
    return replace(w, subscales=w.subscales & 0x7F)


def no_order(w):
    return replace(w, order=w.order.sort().values)


@pytest.mark.parametrize(
    ("op", "change", "quantization"),
    [
        ("linear", swapped_nibbles, "int4"),
        ("experts", swapped_nibbles, "mxfp4"),
        ("linear", scales_of_the_next_group, "fp8"),
        ("experts", scales_of_the_next_group, "int8"),
        ("linear", no_zero_points, "int4"),
        ("experts", no_zero_points, "int4"),
        ("linear", scales_rounded_to_bf16, "int8"),
        ("linear", flushed_subnormals, "fp8"),
        ("linear", no_subminimums, "uint4-g256-s32"),
        ("experts", no_subminimums, "uint4-g256-s32"),
        ("linear", one_subscale_for_32_weights, "int6-g256-s16"),
        ("linear", unsigned_subscales, "iq4-g256-s32"),
        ("linear", no_order, "int4-g64-zp-order"),
        ("experts", no_order, "int4-g64-zp-order"),
    ],
)
def test_a_misread_format_is_caught(op, change, quantization):
    assert re.search(INACCURATE, first_failure(with_wrong_weights(op, change, quantization)).reason)


def test_experts_that_round_the_downs_input_by_the_gates_format_are_caught():
    class AsTheGate(definitions.ExpertsKernel):
        def bind(self, *args):
            call, gate = super().bind(*args), self.spec.formats[0]
            rounds = mock.patch.object(
                QuantizedWeight, "activations", lambda _, x: gate.activations(x)
            )
            return rounds(call) if gate else call

    limits = (OneOf("quantization", ("mixed",)),)
    failure = first_failure(replace(REFERENCE["experts"], factory=AsTheGate, limits=limits))
    assert re.search(INACCURATE, failure.reason)


def test_experts_that_share_the_gates_order_with_the_up_are_caught():
    class OneOrder(definitions.ExpertsKernel):
        def bind(self, *args):
            self._weights["up"].order.copy_(self._weights["gate"].order)
            return super().bind(*args)

    limits = (OneOf("quantization", ("int4-g64-zp-order",)),)
    failure = first_failure(replace(REFERENCE["experts"], factory=OneOrder, limits=limits))
    assert re.search(INACCURATE, failure.reason)


@pytest.mark.parametrize("op", ["linear", "experts"])
def test_activations_that_are_not_quantized_are_caught(op):
    class Unquantized(REFERENCE[op].factory):
        def bind(self, *args):
            widened = mock.patch.object(WeightFormat, "activations", lambda _, x: x.float())
            return widened(super().bind(*args))

    limits = (OneOf("quantization", ("int8",)),)
    assert first_failure(replace(REFERENCE[op], factory=Unquantized, limits=limits)) is not None


def test_an_unclamped_gate_is_caught():
    class Unclamped(ClampedSwiGLU):
        def __call__(self, gate, up):
            up = up.clamp(-self.limit, self.limit)
            return gate * torch.sigmoid(self.alpha * gate) * (up + self.beta)

    def factory(spec, device):
        activation = Unclamped(**vars(spec.activation))
        return definitions.ExpertsKernel(replace(spec, activation=activation), device)

    limits = (OneOf("activation", (ClampedSwiGLU(0.75),)),)
    assert first_failure(replace(REFERENCE["experts"], factory=factory, limits=limits)) is not None


def test_a_quantizer_that_tries_only_the_plain_scale_is_caught():
    class Plain(definitions.QuantizeKernel):
        def bind(self, *args):
            first = {name: scales[:1] for name, scales in CANDIDATES.items()}
            return mock.patch.dict(CANDIDATES, first)(super().bind(*args))

    assert "is wrong" in first_failure(replace(REFERENCE["quantize"], factory=Plain)).reason


def test_an_embedding_from_the_wrong_row_is_caught():
    class Shifted(definitions.LinearKernel):
        def rows(self, ids):
            return super().rows(ids - 1)

    assert first_failure(replace(REFERENCE["linear"], factory=Shifted)).case.lookup


def test_a_sampler_that_reuses_the_last_noise_is_caught():
    class Stale(definitions.SampleKernel):
        def sample(self, logits, rows):
            for row in rows:
                row.position -= 1
            return super().sample(logits, rows)

    assert "choices is wrong" in first_failure(replace(REFERENCE["sample"], factory=Stale)).reason


def _rebits(change):
    """A fault in how each mask's bits are read."""

    def changed(mask):
        bits = np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")
        return np.packbits(change(bits), bitorder="little").tobytes()

    return lambda masks: [mask and changed(mask) for mask in masks]


def _spread(bits, size, combine):
    """Each run of `size` bits gets one value."""
    return np.concatenate(
        [np.full_like(run, combine(run)) for run in np.split(bits, range(size, len(bits), size))]
    )


MASK_FAULTS = {
    "ignores masks": lambda masks: [None] * len(masks),
    "uses the first row's": lambda masks: masks[:1] * len(masks),
    "keeps the last row's for a row with none": lambda masks: [
        mask or masks[i - 1] for i, mask in enumerate(masks)
    ],
    "takes an empty mask for none": lambda masks: [m if m and any(m) else None for m in masks],
    "reads bytes from the top": _rebits(lambda bits: bits.reshape(-1, 8)[:, ::-1].ravel()),
    "is off by one": _rebits(lambda bits: np.roll(bits, 1)),
    "loses a word's sign bit": _rebits(lambda bits: bits & (np.arange(len(bits)) % 32 != 31)),
    "allows the last, partial block": _rebits(
        lambda bits: bits | (np.arange(len(bits)) >= len(bits) // 128 * 128)
    ),
    "judges a block by its first word": _rebits(
        lambda bits: bits | _spread(bits, 128, lambda run: run[:32].all())
    ),
}


@pytest.mark.parametrize("name", MASK_FAULTS)
def test_a_sampler_that_misreads_masks_is_caught(name):
    class Misreads(definitions.SampleKernel):
        def sample(self, logits, rows):
            for row, mask in zip(rows, MASK_FAULTS[name]([r.mask for r in rows]), strict=True):
                row.mask = mask
            return super().sample(logits, rows)

    failure = first_failure(replace(REFERENCE["sample"], factory=Misreads))
    assert failure.case.masked and re.search(INACCURATE, failure.reason)


def test_a_sampler_whose_raw_logprobs_see_the_mask_is_caught():
    class MasksFirst(definitions.SampleKernel):
        def sample(self, logits, rows):
            return super().sample(
                torch.stack([*map(masked, logits, rows)]) if rows else logits, rows
            )

    assert first_failure(replace(REFERENCE["sample"], factory=MasksFirst)).case.masked


def test_experts_that_leave_out_gelus_cubic_term():
    def factory(spec, device):
        activation = replace(spec.activation, cubic=0.0)
        return REFERENCE["experts"].factory(replace(spec, activation=activation), device)

    wrong = replace(REFERENCE["experts"], factory=factory)
    cases = (case for case in sampled(RECORDS["experts"]) if case.cubic)
    assert "failed" in {check(wrong, case).status for case in cases}
