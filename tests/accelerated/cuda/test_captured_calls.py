"""Bound calls inside a graph: a real one on a GPU, and otherwise the stand-in."""

from dataclasses import replace

import pytest
import torch
from stand_in_capture import StandInCapturer

from verikern.accelerated.cuda.capture import CudaCapturer
from verikern.conformance.harness import runner
from verikern.conformance.records.attention import AttentionCase
from verikern.conformance.records.delta_rule import DeltaRuleCase
from verikern.conformance.records.kv_write import KvWriteCase
from verikern.conformance.records.rms_norm import RmsNormCase
from verikern.conformance.records.rope import RopeCase
from verikern.conformance.records.route import RouteCase
from verikern.conformance.records.selective_scan import SelectiveScanCase
from verikern.conformance.records.short_conv import ShortConvCase
from verikern.ops import definitions
from verikern.ops.catalog import KERNELS
from verikern.reference.formats.kv_formats import KV_FORMATS
from verikern.reference.formats.kv_layout import KvLayout
from verikern.reference.ops.attention import AttentionSpec, KvWriteSpec

BF16 = torch.bfloat16
LAYOUT = KvLayout(16, 1, 16, BF16)
BY_ID = {kernel.id: kernel for kernel in KERNELS}
TRITON = "triton" if torch.cuda.is_available() else "triton_interpreter"
DEVICE = runner.device_for(BY_ID[f"attention/{TRITON}"])
ROWS, HEADS, BLOCKS, WIDEST_TABLE = 3, 2, 24, 8192

pytestmark = pytest.mark.skipif(
    bool(why := runner.why_not_here(BY_ID[f"attention/{TRITON}"])), reason=why
)


def capturer():
    return CudaCapturer(DEVICE) if DEVICE.type == "cuda" else StandInCapturer()


@pytest.fixture
def replaying(monkeypatch):
    """Conformance replays every kernel, as it does a GPU's."""
    monkeypatch.setattr(runner, "capturer_for", lambda kernel: capturer())


@pytest.mark.parametrize(
    ("op", "case"),
    [
        ("attention", AttentionCase(LAYOUT, (20, 9), (1, 4), sinks=True)),
        ("kv_write", KvWriteCase(LAYOUT, 5, skips=True)),
        ("rms_norm", RmsNormCase(BF16, 3, 24, scale=0.5)),
        ("rope", RopeCase(BF16, 3, 2, 8)),
        ("route", RouteCase(True, 3, 8, 2, "nan")),
        ("short_conv", ShortConvCase(BF16, (1, 6, 4), 8)),
        ("delta_rule", DeltaRuleCase(BF16, (1, 3), 4, 8)),
        ("selective_scan", SelectiveScanCase(BF16, (1, 3), 4, 8)),
    ],
    ids=lambda item: getattr(item, "id", item),
)
def test_a_replay_conforms(replaying, op, case):
    result = runner.check(BY_ID[f"{op}/{TRITON}"], case)
    assert result.status == "passed", str(result)


@pytest.mark.skipif(DEVICE.type == "cuda", reason="a broken capture may outlive its test")
@pytest.mark.parametrize(
    ("fault", "symptom"),
    [
        (lambda positions, calls: positions.new_full((3,), positions[0].item()), "waits for"),
        (lambda positions, calls: positions + (calls > 1), "error budget"),
    ],
)
def test_conformance_fails_what_is_right_only_outside_a_graph(replaying, fault, symptom):
    class Faulty(definitions.RopeKernel):
        def bind(self, x, positions, *rest):
            bind, calls = BY_ID[f"rope/{TRITON}"].factory(self.spec, DEVICE).bind, []
            return lambda: (calls.append(0), bind(x, fault(positions, len(calls)), *rest)())

    question = runner.Question("rope", RopeCase(BF16, 3, 2, 8))
    question.inputs["positions"].fill_(7)
    reason = runner.ask(replace(BY_ID[f"rope/{TRITON}"], factory=Faulty), question).reason
    assert reason.startswith("as a captured graph") and symptom in reason


def idle_step(layout):
    """A decode step in which every row is padding. Block 0 belongs to no sequence, and is NaN."""
    ones = torch.ones(ROWS, dtype=torch.int32)
    key, value = torch.zeros(2, ROWS, layout.kv_heads, layout.head_dim, dtype=BF16)
    query, out = torch.zeros(2, ROWS, HEADS, layout.head_dim, dtype=BF16)
    pages = torch.full((BLOCKS, layout.page_bytes), 0xFF, dtype=torch.uint8)
    slots = torch.arange(layout.block_size, BLOCKS * layout.block_size)
    shape = 2, len(slots), layout.kv_heads, layout.head_dim
    earlier = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(BF16)
    layout.write(pages, *earlier, slots)
    tables = torch.zeros(ROWS, WIDEST_TABLE, dtype=torch.int32)
    step = {"key": key, "value": value, "query": query, "out": out, "pages": pages}
    return step | {"slots": -ones.long(), "tables": tables, "lengths": ones.clone(), "ones": ones}


def bound(layout, step, window, writer, reader, device):
    write = BY_ID[f"kv_write/{writer}"].factory(KvWriteSpec(layout), device)
    attention = BY_ID[f"attention/{reader}"].factory(AttentionSpec(layout), device)
    cached = (step[name] for name in ("query", "pages", "tables", "lengths", "ones", "out"))
    calls = (
        write.bind(step["key"], step["value"], step["slots"], step["pages"]),
        attention.bind(*cached, 0.25, window),
    )
    return lambda: [call() for call in calls]


@pytest.mark.parametrize(
    ("writer", "name", "window"),
    [
        (TRITON, "auto", None),
        (TRITON, "fp8", 40),
        ("cuda", "auto", None),
        ("cuda", "turboquant_k8v4", 40),
    ],
)
def test_a_step_captured_on_padding_replays_any_lengths(writer, name, window):
    if why := runner.why_not_here(BY_ID[f"kv_write/{writer}"]):
        pytest.skip(why)
    layout, rng = replace(LAYOUT, format=KV_FORMATS[name]), torch.Generator().manual_seed(1)
    static = {name: tensor.to(DEVICE) for name, tensor in idle_step(layout).items()}
    (run := bound(layout, static, window, writer, TRITON, DEVICE))()
    replay = capturer().record(run)
    for lengths in ((300, 17), (5,)):  # the first is split
        step, first = idle_step(layout), 1
        for part in ("key", "value", "query"):
            step[part].normal_(generator=rng)
        for row, length in enumerate(lengths):
            count = -(-length // layout.block_size)
            step["tables"][row, :count] = torch.arange(first, first + count)
            step["lengths"][row], step["slots"][row] = length, first * 16 + length - 1
            first += count
        for part, tensor in static.items():
            tensor.copy_(step[part])
        replay()
        bound(layout, step, window, "reference", "reference", torch.device("cpu"))()
        assert torch.equal(static["pages"].cpu(), step["pages"]), "padding writes nothing"
        live = slice(len(lengths))
        torch.testing.assert_close(static["out"][live].cpu(), step["out"][live], atol=2**-6, rtol=0)
