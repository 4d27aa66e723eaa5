"""debug="shadow" on tiny models: no false alarm, no change, and a planted fault is replayed."""

import json
import logging
import math
import tempfile
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from tiny_models import copy, edit_tensors, generate, random_ids

import verikern as vk
from verikern.cli.main import main
from verikern.conformance.harness.runner import Question
from verikern.conformance.records.sample import SampleCase, tabulate
from verikern.conformance.records.shared.saved_rows import rows_as_bytes
from verikern.engine.cache.retention import BLOCK_SIZE
from verikern.ops import catalog, definitions, selfcheck
from verikern.ops.definitions import REFERENCE
from verikern.reference.ops.sample import logprobs, scores
from verikern.reference.sampling.sample_row import SampleRow

PROMPT = random_ids(20)


@pytest.fixture(autouse=True)
def _saved_in_tmp_path(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def shadowed(folder, **options):
    return vk.LLM(folder, debug="shadow", max_model_len=128, **options)


def plant(monkeypatch, op, factory):
    """Stands for a fault that the self-check's one case does not meet."""
    kernel = vk.Kernel(op, "cuda", "planted", factory)  # it ranks first
    monkeypatch.setattr(selfcheck, "failure", lambda *args: None)
    monkeypatch.setattr(catalog, "KERNELS", (kernel, *catalog.KERNELS))


def spoiling(op, argument, when=lambda *args: True):
    """The reference, but for one changed element of an output."""

    class Spoilt(REFERENCE[op].factory):
        def bind(self, *args):
            right = super().bind(*args)

            def call():
                right()
                if when(*args):
                    row = int(args[2][0]) // BLOCK_SIZE if op == "kv_write" else -1
                    args[argument][row].view(-1)[0] += 1

            return call

    return Spoilt


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("gpt_oss", {"quantization": "int4", "kv_cache_dtype": "fp8"}),
        ("hybrid", {"kv_cache_dtype": "turboquant_3bit_nc", "max_num_batched_tokens": 50}),
        ("dense", {"dtype": "float32"}),
    ],
)
def test_it_checks_every_op_and_changes_nothing(tiny, kind, options):
    params = {"temperature": 0.8, "top_p": 0.9, "seed": 1, "max_tokens": 3, "min_tokens": 2}
    params |= {"logprobs": 2, "prompt_logprobs": 1, "logit_bias": {7: 2.0}, "bad_words": ["a"]}
    prompts, llm = [random_ids(70), PROMPT], shadowed(tiny(kind), **options)
    plain = vk.LLM(tiny(kind), max_model_len=128, **options)
    for ours, theirs in zip(*(generate(m, prompts, **params) for m in (llm, plain)), strict=True):
        assert (ours.outputs, ours.prompt_logprobs) == (theirs.outputs, theirs.prompt_logprobs)
    report, plan = llm.shadow_report(), llm._engine.plan
    assert report.fault is None and 0.25 < max(report.worst.values()) <= 1
    assert {site.op for site in report.worst} == {s.spec.op for s in plan.selections}
    for op in ("linear", "experts", "rope", "rms_norm", "kv_write", "attention"):
        layers = {site.layer for site in report.worst if site.op == op}
        assert layers - {None} == set(range(plan.description.layers))
    with pytest.raises(ValueError, match="debug='shadow'"):
        plain.shadow_report()


@pytest.mark.parametrize(
    ("op", "argument"),
    [
        ("linear", 1),
        ("experts", 3),
        ("route", 2),
        ("rms_norm", 2),
        ("rope", 0),
        ("kv_write", 3),
        ("attention", 5),
        ("quantize", 1),
    ],
)
def test_a_fault_in_any_op_is_named_and_replayed(tiny, monkeypatch, op, argument):
    plant(monkeypatch, op, spoiling(op, argument))
    llm = shadowed(tiny("moe"), quantization="int8" if op == "quantize" else None)
    generate(llm, [PROMPT], max_tokens=1)
    fault = llm.shadow_report().fault
    assert fault.site.op == op
    assert (fault.step, fault.site.layer) == ((0, None) if op == "quantize" else (1, 0))
    assert vk.notices() == [f"Shadow mode found a fault at {fault}"]
    assert main(["conform", "--replay", str(fault.file)]) == 1
    assert main(["conform", "--replay", str(fault.file), "portable", "reference"]) == 0


@pytest.mark.parametrize(
    ("op", "argument", "name"),
    [
        ("linear", 0, "x"),
        ("experts", 0, "x"),
        ("experts", 2, "weights"),
        ("route", 0, "logits"),
        ("rms_norm", 1, "weight"),
        ("rope", 2, "table"),
        ("kv_write", 0, "key"),
        ("attention", 0, "query"),
        ("attention", 1, "pages"),
        ("quantize", 0, "weight"),
    ],
)
def test_a_changed_input_is_named_and_saved_as_it_was(tiny, monkeypatch, op, argument, name):
    class Clobbers(REFERENCE[op].factory):
        def bind(self, *args):
            right = super().bind(*args)
            return lambda: (args[argument].zero_(), right())

    plant(monkeypatch, op, Clobbers)
    llm = shadowed(tiny("moe"), quantization="int8" if op == "quantize" else None)
    generate(llm, [PROMPT], max_tokens=1)
    fault = llm.shadow_report().fault
    assert (fault.site.op, fault.problem) == (op, f"the input {name} was changed")
    assert load_file(fault.file)[f"input.{name}"].any()
    assert main(["conform", "--replay", str(fault.file)]) == 1
    assert main(["conform", "--replay", str(fault.file), "reference"]) == 0


def test_a_sampler_that_changes_its_logits_is_named(tiny, monkeypatch):
    class Clobbers(definitions.SampleKernel):
        def sample(self, logits, rows):
            return super().sample(logits.neg_(), rows)

    plant(monkeypatch, "sample", Clobbers)
    llm = shadowed(tiny("dense"))
    generate(llm, [PROMPT], max_tokens=1)
    assert llm.shadow_report().fault.problem == "the input logits was changed"


def test_a_wrong_token_is_named_and_replayed(tiny, monkeypatch):
    class Shifted(definitions.SampleKernel):
        def sample(self, logits, rows):
            return super().sample(logits.roll(1, 1), rows)

    plant(monkeypatch, "sample", Shifted)
    llm = shadowed(tiny("dense"))
    generate(llm, [PROMPT], max_tokens=1, temperature=0.1, top_p=0.9, repetition_penalty=1.2)
    fault = llm.shadow_report().fault
    assert fault.site.op == "sample"
    assert main(["conform", "--replay", str(fault.file)]) == 1
    assert main(["conform", "--replay", str(fault.file), "portable"]) == 0


def test_a_mask_is_checked_saved_and_replayed(tiny, monkeypatch):
    class Unmasked(definitions.SampleKernel):
        def sample(self, logits, rows):
            return super().sample(logits, [SampleRow(row.params, row.vocab_size) for row in rows])

    params = {"max_tokens": 3, "logprobs": 2, "structured_outputs": {"regex": "[0-9]+"}}
    llm = shadowed(tiny("dense"))
    assert generate(llm, [PROMPT], **params)[0].outputs[0].text.isdigit()
    assert llm.shadow_report().fault is None

    plant(monkeypatch, "sample", Unmasked)
    llm = shadowed(tiny("dense"))
    generate(llm, [PROMPT], **params)
    fault = llm.shadow_report().fault
    assert fault.site.op == "sample"
    assert main(["conform", "--replay", str(fault.file)]) == 1
    assert main(["conform", "--replay", str(fault.file), "portable"]) == 0


@pytest.fixture
def saved(tiny, monkeypatch):
    """A fault in the first decode step."""
    plant(monkeypatch, "experts", spoiling("experts", 3, when=lambda x, *_: len(x) == 1))
    llm = shadowed(tiny("moe"))
    generate(llm, [PROMPT], max_tokens=3)
    assert llm.shadow_report().fault.step == 2
    return llm.shadow_report().fault.file


def test_only_the_experts_that_were_used_are_saved(saved):
    tensors = load_file(saved)
    assert (len(tensors["input.down"]), len(tensors["touched.down"])) == (2, 5)
    assert len(list(saved.parent.glob("verikern-*"))) == 1


def test_only_the_pages_that_were_seen_are_saved(tiny, monkeypatch):
    plant(monkeypatch, "attention", spoiling("attention", 5, when=lambda q, *_: len(q) == 1))
    llm = shadowed(tiny("sliding"))
    generate(llm, [random_ids(100)], max_tokens=2)
    pages = load_file(llm.shadow_report().fault.file)["input.pages"]
    assert len(pages) == len({position // BLOCK_SIZE for position in range(61, 101)})


def test_a_damaged_or_foreign_file_is_refused(saved, capsys):
    data, other = saved.read_bytes(), saved.with_name("other")
    with safe_open(saved, "pt") as file:
        metadata = file.metadata()
    moved = json.dumps(json.loads(metadata["call"]) | {"step": 9})
    for write, error in (
        (lambda: None, "is not a file"),
        (lambda: other.write_bytes(b""), "is not a safetensors file"),
        (lambda: other.write_bytes(data[:-9]), "is damaged"),
        (lambda: other.write_bytes(data[:-1] + bytes([data[-1] ^ 1])), "checksum"),
        (lambda: save_file(load_file(saved), other, metadata | {"call": moved}), "checksum"),
        (lambda: save_file(load_file(saved), other, metadata | {"version": "3"}), "has version 3"),
        (lambda: save_file(load_file(saved), other), "not a call that shadow mode saved"),
    ):
        write()
        assert main(["conform", "--replay", str(other)]) == 1
        assert error in capsys.readouterr().err


def test_the_first_nan_is_named_though_the_kernel_is_right(tiny, tmp_path):
    name = "model.layers.1.self_attn.o_proj.weight"
    llm = shadowed(
        edit_tensors(copy(tiny("dense"), tmp_path), lambda t: t[name][3].fill_(math.nan))
    )
    generate(llm, [PROMPT], max_tokens=1)
    fault = llm.shadow_report().fault
    assert (fault.site[:3], "has NaN" in fault.problem) == ((1, "linear", "out"), True)


def test_a_fault_that_cannot_be_saved_is_still_named(tiny, monkeypatch, tmp_path, caplog):
    plant(monkeypatch, "rope", spoiling("rope", 0))
    llm = shadowed(tiny("dense"))
    monkeypatch.setattr(tempfile, "tempdir", str(Path(tmp_path, "missing")))
    with caplog.at_level(logging.INFO, logger="verikern"):
        generate(llm, [PROMPT], max_tokens=1)
    assert "could not be saved" in llm.shadow_report().fault.problem
    assert str(llm.shadow_report()) in caplog.messages[-1]


def judged(logits, row, token, source):
    case = SampleCase(torch.float32, 1, len(logits), top=1)
    inputs = {"logits": logits[None], "numbers": torch.arange(1), "requests": rows_as_bytes([row])}
    table = tabulate([token], [logprobs(source, token, 1)], 1)
    return Question("sample", case, inputs).judge(
        dict(zip(("choices", "logprobs"), table, strict=True))
    )[0]


@pytest.mark.parametrize(("gap", "fair"), [(1e-5, True), (1e-4, False)])
def test_a_sampler_may_take_either_side_of_a_near_tie_in_scores(gap, fair):
    row = SampleRow(vk.SamplingParams(logprobs=1), 2, seed=3)
    logits = (torch.tensor([gap, 0]) - scores(torch.zeros(2), row)).float()
    assert judged(logits, row, 0, logits) <= 1
    assert (judged(logits, row, 1, logits) <= 1) == fair


@pytest.mark.parametrize(("gap", "fair"), [(1e-5, True), (1e-4, False)])
def test_a_sampler_may_take_either_side_of_a_near_tie_in_top_p(gap, fair):
    params = vk.SamplingParams(top_p=0.6 + gap, logprobs=1, logprobs_mode="processed_logprobs")
    logits, row = torch.tensor([0.6, 0.3, 0.1]).log(), SampleRow(params, 3, seed=0)
    assert (judged(logits, row, 0, torch.tensor([0, -math.inf, -math.inf])) <= 1) == fair
