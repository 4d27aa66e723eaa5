"""Calls taken from a signature: routers, pools, the small cases, and the release's files."""

import tempfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import verikern as vk
from verikern.cli.main import main
from verikern.conformance.harness import suite
from verikern.conformance.harness.runner import InvalidCase, Question, ask
from verikern.conformance.shadow import Shadow, files, watch
from verikern.ops.definitions import REFERENCE
from verikern.plugin import (
    Grouping,
    KvCopyKernel,
    KvCopySpec,
    KvLayout,
    RouteKernel,
    RouteSpec,
    ShortConvKernel,
    ShortConvSpec,
)

#: Written by shadow mode in each version of its format, from the reference's calls.
FILES = {f"{f.parent.name}/{f.stem}": f for f in sorted(Path(__file__).parent.glob("calls_v*/*"))}
REGROUPED = FILES.pop("calls_v1/attention_turboquant_4bit")


@pytest.fixture(autouse=True)
def _saved_in_tmp_path(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def fault_of(factory, spec, *arguments):
    shadow = Shadow()
    shadow.started = True
    watch(vk.Kernel(spec.op, "cuda", "planted", factory), spec, "role", shadow).bind(*arguments)()
    assert shadow.report().calls == 1
    return shadow.report().fault


@pytest.mark.parametrize("file", FILES.values(), ids=FILES)
def test_a_file_of_any_version_replays_and_has_the_outputs_that_it_was_saved_with(file):
    assert main(["conform", "--replay", str(file), "portable", "reference"]) == 0
    saved, tensors = files.load(file), load_file(file)
    outputs = {n.removeprefix("output."): t for n, t in tensors.items() if n.startswith("output.")}
    assert outputs and not Question(saved.fault.site.op, saved.case, saved.inputs).judge(outputs)[1]


def test_the_keys_of_version_1_are_regrouped():
    """Both files have the same keys, none of which lies near a boundary between two codes."""
    old, new = files.load(REGROUPED), files.load(FILES["calls_v2/attention_turboquant_4bit"])
    codes = [saved.case.layout.fields(saved.inputs["pages"])[:2] for saved in (old, new)]
    assert all(map(torch.equal, *codes))
    assert not torch.equal(load_file(REGROUPED)["input.pages"], old.inputs["pages"])
    assert main(["conform", "--replay", str(REGROUPED), "portable", "reference"]) == 0


def test_inputs_that_do_not_fit_the_signature_reach_no_kernel():
    saved = files.load(FILES["calls_v1/rms_norm"])
    question = Question("rms_norm", saved.case, {**saved.inputs, "weight": torch.ones(7)})
    with pytest.raises(InvalidCase, match=r"weight must have shape \[8\]"):
        ask(REFERENCE["rms_norm"], question)


def routed(factory, logits, bias):
    spec = RouteSpec(len(logits), 2, True, Grouping(1, 1, sigmoid=True))
    outputs = torch.empty(1, 2, dtype=torch.int32), torch.empty(1, 2)
    return fault_of(factory, spec, torch.tensor([logits]), *outputs, torch.tensor(bias))


class Unbiased(RouteKernel):
    def bind(self, logits, ids, weights, bias):
        return super().bind(logits, ids, weights)


def test_a_router_is_held_to_its_bias():
    call = [3.0, 2.0, 1.0, 0.0], [0.0, 0.0, 0.0, 1.0]
    assert routed(RouteKernel, *call) is None
    fault = routed(Unbiased, *call)
    assert "of ids is wrong" in fault.problem
    assert main(["conform", "--replay", str(fault.file), "reference"]) == 0


@pytest.mark.parametrize(("gap", "fair"), [(1e-6, True), (1e-4, False)])
@pytest.mark.parametrize("logits", [[3.0, 1.0, 1.0], [-3.0, 1.0, 1.0]], ids=["last", "order"])
def test_a_router_may_take_either_side_of_a_near_tie(logits, gap, fair):
    assert (routed(Unbiased, logits, [0.0, 0.0, gap]) is None) == fair


def test_only_the_named_rows_of_a_strided_pool_are_copied():
    class Backwards(KvCopyKernel):
        def bind(self, pages, sources, targets):
            return super().bind(pages, targets, sources)

    spec = KvCopySpec(KvLayout(2, 1, 4, torch.bfloat16))
    pool = torch.randint(256, (1000, 3, spec.layout.page_bytes), dtype=torch.uint8)[:, 1]
    pairs = torch.tensor([[900, -1], [7, -1]])
    assert fault_of(KvCopyKernel, spec, pool.clone(), *pairs) is None
    before = pool[[7, 900]]
    saved = files.load(fault_of(Backwards, spec, pool, *pairs).file)
    assert torch.equal(saved.inputs["pages"], before) and saved.case.strided
    assert [saved.inputs[name].tolist() for name in ("sources", "targets")] == [[1, -1], [0, -1]]


def convolved(factory, states, loads, saves):
    """Two tokens of one sequence and one of another, with the loads in a column of a table."""
    x = torch.arange(12, dtype=torch.bfloat16).view(3, 4)
    loads, lengths = torch.tensor([loads, [2, 1]], dtype=torch.int32).T.contiguous().unbind(1)
    indices = loads, torch.tensor(saves), lengths.contiguous()
    arguments = x, x + 1, x + 2, torch.ones(3, 4), None, states, *indices, torch.empty_like(x)
    return fault_of(factory, ShortConvSpec(4, 3, x.dtype), *arguments)


def test_a_convolution_is_held_to_the_states_as_they_were_before_it_ran():
    class Forgetful(ShortConvKernel):
        def bind(self, *args):
            return super().bind(*args[:6], torch.full_like(args[6], -1), *args[7:])

    pool = torch.full((1000, 5, 2, 4), torch.nan)[:, 3]
    pool[900] = 0.5
    indices = [900, -1], [7, 900, 30]
    assert convolved(ShortConvKernel, pool.clone(), *indices) is None
    file = convolved(Forgetful, pool, *indices).file
    saved = files.load(file).inputs
    assert [saved[name].tolist() for name in ("loads", "saves")] == [[2, -1], [0, 2, 1]]
    assert (saved["states"][2] == 0.5).all()
    assert main(["conform", "--replay", str(file), "portable", "reference"]) == 0


@pytest.mark.parametrize("slots", [0, 2])
def test_a_convolution_that_names_no_slot_is_not_blamed_for_its_pool(slots):
    pool = torch.full((slots, 2, 4), torch.nan)
    assert convolved(ShortConvKernel, pool, [-1, -1], [-1, -1, -1]) is None


@pytest.mark.parametrize("op", REFERENCE)
def test_conformance_runs_the_small_case_and_says_how_to_repeat_it(op):
    results = suite.run([REFERENCE[op]], only="self-check")
    assert {result.status for result in results} == {"passed"}
    assert results[0].command == f"verikern conform {op}/reference --case self-check"
