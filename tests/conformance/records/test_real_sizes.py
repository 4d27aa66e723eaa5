"""The default sample fails a kernel that is right only while one size, or one index, is small."""

import functools
from copy import copy
from dataclasses import replace

import pytest
import torch

import verikern as vk
from verikern.accelerated.triton.kernels import INTERPRETER
from verikern.conformance.harness import buffers, suite
from verikern.conformance.harness.runner import Question, ask, check, why_not_here
from verikern.conformance.harness.sampled import format_of, sampled
from verikern.conformance.harness.stretched import stretched
from verikern.conformance.records import RECORDS
from verikern.ops import definitions
from verikern.ops.definitions import DEFINITIONS, REFERENCE


def misreads(name, change):
    """Makes the reference, with `change(argument)` in the place of one argument."""

    def make(op):
        place = list(DEFINITIONS[op].signature.parameters).index(name)

        def changed(args):
            return *args[:place], change(args[place]), *args[place + 1 :]

        class Wrong(REFERENCE[op].factory):
            def bind(self, *args):
                bind = super().bind
                return lambda: bind(*changed(args))()

            def sample(self, *args):
                return super().sample(*changed(args))

        return Wrong

    return make


def stops(name, dim, size, rest=0):
    """Takes the argument's elements from `size` on, in one dimension, for `rest`."""
    return misreads(name, lambda t: t.index_fill(dim, torch.arange(t.shape[dim])[size:], rest))


def wraps(name, size):
    """Holds the argument's indices in too few bits."""
    return misreads(name, lambda t: t.where((t < 0) | (t == 2**31 - 1), t % size))


def wraps_offsets(name, size=2**31):
    """Computes where the rows of the argument start in too few bits."""

    def rows(t):
        flat = t.as_strided(((len(t) - 1) * t.stride(0) + t[0].numel(),), (1,))
        starts = torch.arange(len(t)) * t.stride(0) % size
        return flat[starts[:, None] + torch.arange(t[0].numel())].view(t.shape)

    return misreads(name, rows)


def loses_far_rows(name):
    """Does not write the rows of an output whose offsets overflow int32."""
    return leaves(name, lambda out: out[-(-(2**31) // out.stride(0)) :])


def skips(name, dim, size):
    """Does not write an output from `size` on, in one dimension."""
    return leaves(name, lambda out: out[(slice(None),) * dim + (slice(size, None),)])


def leaves(name, part):
    """Leaves `part(output)` as it was."""

    def make(op):
        class Wrong(REFERENCE[op].factory):
            def bind(self, *args):
                right, out = (
                    super().bind(*args),
                    args[list(DEFINITIONS[op].signature.parameters).index(name)],
                )
                rest = part(out)

                def call():
                    before = rest.clone()
                    right()
                    rest.copy_(before)

                return call

        return Wrong

    return make


def overrides(method, change):
    """Makes the reference, whose `method` gets `change(*arguments)`."""

    def make(op):
        right = getattr(REFERENCE[op].factory, method)
        wrong = {method: lambda self, *args: right(self, *change(*args))}
        return type("Wrong", (REFERENCE[op].factory,), wrong)

    return make


def each_row(**changes):
    """The sampler reads these attributes of each row through a function."""

    def changed(row):
        wrong = copy(row)
        vars(wrong).update({name: change(getattr(row, name)) for name, change in changes.items()})
        return wrong

    return misreads("rows", lambda rows: list(map(changed, rows)))


def at_most(name, most):
    return each_row(params=lambda p: replace(p, **{name: (n := getattr(p, name)) and min(n, most)}))


def first_rows(weight, size):
    return weight.index_fill(0, torch.arange(len(weight))[size:], 0)


FAULTS = {
    ("linear", "tokens"): skips("out", 0, 2**16),
    ("linear", "depth"): stops("x", 1, 2**16),
    ("linear", "vocabulary"): skips("out", 1, 2**18),
    ("linear", "token id"): overrides("rows", lambda ids: [ids % 2**18]),
    ("linear", "row offset"): wraps_offsets("x"),
    ("linear", "logits' offset"): loses_far_rows("out"),
    ("experts", "tokens"): skips("out", 0, 2**16),
    ("experts", "hidden"): stops("x", 1, 2**14),
    ("experts", "intermediate"): overrides(
        "load", lambda e, part, w: (e, part, first_rows(w, 2**16))
    ),
    ("experts", "experts"): wraps("ids", 256),
    ("experts", "top-k"): stops("ids", 1, 16, rest=-1),
    ("experts", "row offset"): wraps_offsets("x"),
    ("repack", "blocks"): skips("codes", 0, 2**18),
    ("quantize", "rows"): skips("codes", 0, 2**18),
    ("quantize", "width"): stops("weight", 1, 2**16),
    ("quantize", "row offset"): wraps_offsets("weight"),
    ("route", "tokens"): skips("ids", 0, 2**16),
    ("route", "experts"): stops("logits", 1, 1024, rest=-torch.inf),
    ("route", "top-k"): skips("ids", 1, 24),
    ("route", "group size"): stops("logits", 1, 256, rest=-torch.inf),
    ("rms_norm", "tokens"): skips("out", 0, 2**16),
    ("rms_norm", "width"): stops("x", 2, 2**14),
    ("rms_norm", "heads"): skips("out", 1, 64),
    ("rms_norm", "row offset"): wraps_offsets("x"),
    ("gate", "tokens"): skips("x", 0, 2**16),
    ("gate", "width"): skips("x", 1, 2**14),
    ("gate", "row offset"): loses_far_rows("x"),
    ("add", "tokens"): skips("total", 0, 2**16),
    ("add", "width"): skips("out", 1, 2**14),
    ("add", "row offset"): wraps_offsets("x"),
    ("softcap", "sequences"): skips("x", 0, 1024),
    ("softcap", "vocabulary"): skips("x", 1, 2**18),
    ("softcap", "row offset"): loses_far_rows("x"),
    ("reweight", "tokens"): skips("weights", 0, 2**16),
    ("reweight", "experts"): wraps("ids", 256),
    ("head_linear", "tokens"): skips("out", 0, 2**16),
    ("head_linear", "heads"): skips("out", 1, 64),
    ("head_linear", "head size"): stops("x", 2, 512),
    ("head_linear", "row offset"): wraps_offsets("x"),
    ("latent_attention", "context"): misreads("seq_lens", lambda ends: ends.clamp(max=2**17)),
    ("latent_attention", "prefill"): skips("out", 0, 1024),
    ("latent_attention", "sequences"): stops("query_lens", 0, 1024),
    ("latent_attention", "heads"): stops("rope_query", 1, 64),
    ("latent_attention", "head size"): stops("query", 2, 512),
    ("latent_attention", "block index"): wraps("block_tables", 2**20),
    ("latent_attention", "row offset"): wraps_offsets("rope_query"),
    ("latent_write", "tokens"): stops("slots", 0, 2**16, rest=-1),
    ("latent_write", "head size"): stops("latent", 1, 512),
    ("latent_write", "slot index"): wraps("slots", 2**24),
    ("latent_write", "row offset"): wraps_offsets("latent"),
    ("rope", "tokens"): skips("x", 0, 2**16),
    ("rope", "heads"): skips("x", 1, 128),
    ("rope", "head size"): skips("x", 2, 512),
    ("rope", "position"): wraps("positions", 2**17),
    ("rope", "table offset"): wraps("positions", 2**32 // (128 * 4)),
    ("rope", "row offset"): loses_far_rows("x"),
    ("attention", "context"): misreads("seq_lens", lambda lengths: lengths.clamp(max=2**17)),
    ("attention", "tokens"): skips("out", 0, 2**16),
    ("attention", "prefill"): skips("out", 0, 1024),
    ("attention", "sequences"): stops("query_lens", 0, 1024),
    ("attention", "window"): misreads("window", lambda window: window and min(window, 2**14)),
    ("attention", "position"): misreads("seq_lens", lambda lengths: lengths - (lengths >> 20)),
    ("attention", "heads"): stops("query", 1, 64),
    ("attention", "KV heads"): stops("query", 1, 64),
    ("attention", "head size"): stops("query", 2, 512),
    ("attention", "block size"): stops("pages", 1, 2048 * 128),
    ("attention", "block index"): wraps("block_tables", 2**20),
    ("attention", "row offset"): wraps_offsets("query"),
    ("short_conv", "tokens"): stops("x", 0, 2**16),
    ("short_conv", "sequences"): stops("loads", 0, 1024, rest=-1),
    ("short_conv", "channels"): skips("states", 2, 2**14),
    ("short_conv", "slot index"): wraps("loads", 2**24),
    ("short_conv", "row offset"): loses_far_rows("out"),
    ("delta_rule", "tokens"): stops("value", 0, 2**16),
    ("delta_rule", "sequences"): stops("loads", 0, 1024, rest=-1),
    ("delta_rule", "heads"): skips("states", 1, 64),
    ("delta_rule", "head size"): stops("key", 2, 512),
    ("delta_rule", "slot index"): wraps("loads", 2**23),
    ("delta_rule", "row offset"): loses_far_rows("out"),
    ("selective_scan", "tokens"): stops("x", 0, 2**16),
    ("selective_scan", "sequences"): stops("loads", 0, 1024, rest=-1),
    ("selective_scan", "heads"): skips("states", 1, 64),
    ("selective_scan", "head size"): stops("b", 2, 512),
    ("selective_scan", "slot index"): wraps("loads", 2**23),
    ("selective_scan", "row offset"): loses_far_rows("out"),
    ("sample", "vocabulary"): stops("logits", 1, 2**18, rest=-torch.inf),
    ("sample", "mask"): each_row(_mask=lambda m: m and m[: 2**15].ljust(len(m), b"\xff")),
    ("sample", "token id"): overrides(
        "logprobs", lambda x, ids, top: (x, [i % 2**18 for i in ids], top)
    ),
    ("sample", "sequences"): stops("logits", 0, 1024),
    ("sample", "top-k"): at_most("top_k", 1024),
    ("sample", "logprobs"): at_most("logprobs", 256),
    ("sample", "generated"): each_row(position=lambda position: position % 2**17),
    ("sample", "row offset"): wraps_offsets("logits"),
    ("kv_write", "tokens"): stops("slots", 0, 2**16, rest=-1),
    ("kv_write", "heads"): stops("key", 1, 64),
    ("kv_write", "head size"): stops("value", 2, 512),
    ("kv_write", "block size"): skips("pages", 1, 2048 * 128),
    ("kv_write", "slot index"): wraps("slots", 2**24),
    ("kv_write", "row offset"): wraps_offsets("value"),
    ("kv_gather", "tokens"): stops("slots", 0, 2**16, rest=-1),
    ("kv_gather", "heads"): skips("key", 1, 64),
    ("kv_gather", "head size"): skips("value", 2, 512),
    ("kv_gather", "block size"): stops("pages", 1, 2048 * 128),
    ("kv_gather", "slot index"): wraps("slots", 2**24),
    ("kv_gather", "row offset"): loses_far_rows("value"),
    ("kv_copy", "blocks"): stops("sources", 0, 2**13, rest=-1),
    ("kv_copy", "heads"): skips("pages", 1, 64 * 16 * 128),
    ("kv_copy", "head size"): skips("pages", 1, 16 * 512 * 4),
    ("kv_copy", "block size"): skips("pages", 1, 2048 * 128),
    ("kv_copy", "block index"): wraps("sources", 2**20),
    ("kv_export", "blocks"): stops("blocks", 0, 2**13, rest=-1),
    ("kv_export", "heads"): skips("token_major", 2, 64),
    ("kv_export", "head size"): skips("token_major", 3, 512 * 4),
    ("kv_export", "block size"): skips("token_major", 1, 2048),
    ("kv_export", "block index"): wraps("blocks", 2**20),
    ("kv_import", "blocks"): stops("blocks", 0, 2**13, rest=-1),
    ("kv_import", "heads"): stops("token_major", 2, 64),
    ("kv_import", "head size"): stops("token_major", 3, 512 * 4),
    ("kv_import", "block size"): stops("token_major", 1, 2048),
    ("kv_import", "block index"): wraps("blocks", 2**20),
}
FAULTS |= {("ungated_experts", d): fault for (op, d), fault in FAULTS.items() if op == "experts"}


def wrong_kernel(op, make):
    return replace(REFERENCE[op], name="wrong", factory=make(op))


@functools.cache
def small_question(op):
    """One in which each of these kernels is right."""
    return Question(op, sampled(RECORDS[op])[1])


def test_every_dimension_has_a_wrong_kernel():
    dimensions = {(op, d) for op, r in RECORDS.items() for d in (*r.large_cases(), *r.far_cases())}
    assert dimensions == set(FAULTS)


@pytest.mark.parametrize(("op", "dimension"), FAULTS)
def test_the_fault_is_caught(op, dimension):
    kernel = wrong_kernel(op, FAULTS[op, dimension])
    assert ask(kernel, small_question(op)).status == "passed"
    result = check(kernel, next(case for name, case in stretched(kernel) if name == dimension))
    assert "is wrong" in result.reason or "error budget" in result.reason, result


def test_the_default_run_fails_a_rope_with_256_positions_and_finds_where():
    results = suite.run([wrong_kernel("rope", wraps("positions", 256))], "sample")
    (failure,) = suite.shrunk_failures(results)
    assert failure.case.first_position < 512
    assert check(failure.kernel, RECORDS["rope"].parse(failure.case.id)).status == "failed"


def test_a_case_is_brought_within_a_kernels_limits():
    limits = vk.OneOf("head_dim", (64, 128)), vk.OneOf("dtype", (torch.float16,))
    cases = dict(stretched(replace(REFERENCE["rope"], limits=limits)))
    assert cases.keys() == dict(stretched(REFERENCE["rope"])).keys()
    assert (cases["tokens"].head_dim, cases["head size"].head_dim) == (64, 128)
    assert {case.dtype for case in cases.values()} == {torch.float16}
    assert cases["tokens"].tokens > 2**16 and not vk.notices()


def test_a_kernel_of_one_format_meets_every_dimension():
    limits = vk.OneOf("quantization", ("int4",)), vk.MultipleOf("in_features", 128)
    cases = dict(stretched(replace(REFERENCE["linear"], limits=limits)))
    assert cases.keys() == dict(stretched(REFERENCE["linear"])).keys()
    assert {format_of(RECORDS["linear"].spec(case)) for case in cases.values()} == {"int4"}


def test_a_case_that_limits_would_make_huge_is_left_out_and_reported():
    kernel = replace(REFERENCE["linear"], limits=(vk.OneOf("in_features", (4096,)),))
    assert "vocabulary" not in dict(stretched(kernel))
    assert "linear/reference is untried at some real sizes" in vk.notices()[0]


def test_a_case_with_no_room_is_reported_and_not_failed(monkeypatch):
    def refuse(nbytes):
        raise MemoryError

    monkeypatch.setattr(buffers, "lazy_zeros", refuse)
    result = check(REFERENCE["rope"], RECORDS["rope"].far_cases()["position"])
    assert result.status == "unavailable" and "no room" in result.reason
    assert "rope is untried" in vk.notices()[0]


def test_a_write_beside_a_far_row_is_seen():
    class Overruns(definitions.RopeKernel):
        def bind(self, x, *rest):
            right = super().bind(x, *rest)
            after = x.as_strided((1,), (1,), x.storage_offset() + x.stride(0) + x[0].numel())
            return lambda: (right(), after.zero_())

    case = RECORDS["rope"].far_cases()["row offset"]
    assert "bytes outside x" in check(replace(REFERENCE["rope"], factory=Overruns), case).reason


def runnable(op):
    return [kernel for kernel in suite.matching([op]) if not why_not_here(kernel)]


def require_conformance(results):
    assert results
    assert [str(result) for result in results if result.status == "failed"] == []


@pytest.mark.parametrize("op", [op for op, record in RECORDS.items() if record.far_cases()])
def test_every_compiled_kernel_conforms_at_far_offsets(op):
    kernels = [kernel for kernel in runnable(op) if kernel.name != INTERPRETER]
    questions = [Question(op, case) for case in RECORDS[op].far_cases().values()]
    require_conformance([ask(kernel, question) for question in questions for kernel in kernels])


@pytest.mark.slow
@pytest.mark.parametrize("op", RECORDS)
def test_every_kernel_conforms_at_real_sizes(op):
    results = list(suite.at_real_sizes(runnable(op)))
    require_conformance(results)
    ran = {result.case for result in results if result.kernel is REFERENCE[op]}
    assert ran == {case for _, case in stretched(REFERENCE[op])}
