"""`verikern conform`: its reports, its cases at the limits, and how it shrinks a failure."""

import json
import shlex
import signal
import subprocess
import sys
from dataclasses import replace
from xml.etree import ElementTree

import pytest
import torch

import verikern as vk
from verikern.cli.main import main
from verikern.conformance.harness import suite
from verikern.conformance.harness.sampled import format_of, sampled
from verikern.conformance.records import RECORDS
from verikern.ops import catalog, definitions
from verikern.registry import AtMost, Kernel, MultipleOf, OneOf


class DropsTheTail(definitions.RmsNormKernel):
    def bind(self, x, weight, out, *rest):
        right = super().bind(x, weight, out, *rest)
        return lambda: (right(), out[..., 8:].zero_())


def enrol(monkeypatch, op="rms_norm", factory=DropsTheTail, **declared):
    kernel = Kernel(op, "portable", "trial", factory, **declared)
    monkeypatch.setattr(catalog, "KERNELS", (kernel, *catalog.KERNELS))
    return kernel


def test_the_matrix_has_every_status(monkeypatch, capsys, tmp_path):
    enrol(monkeypatch, limits=(OneOf("dtype", (torch.bfloat16,)),))
    enrol(monkeypatch, "rope", features=("no_such_feature",))
    junit, chosen = tmp_path / "junit.xml", ["trial", "rms_norm/reference"]
    assert main(["conform", *chosen, "--json", "--junit", str(junit)]) == 1
    out, err = capsys.readouterr()
    cells = {(c["op"], c["kernel"], c["format"]): c for c in json.loads(out)["matrix"]}
    assert cells["rms_norm", "trial", "bfloat16"]["status"] == "failed"
    assert cells["rms_norm", "trial", "float16"]["reason"] == "dtype is float16; use bfloat16"
    assert cells["rope", "trial", "float16"]["status"] == "unavailable"
    assert cells["rope", "trial", "float16"]["evidence"] == "compiled only"
    assert 0.25 < cells["rms_norm", "reference", "float16"]["budget_used"] <= 1
    assert "rms_norm/trial failed" in err
    totals = ElementTree.parse(junit).find("testsuite").attrib
    assert (totals["tests"], totals["failures"], totals["skipped"]) == ("9", "1", "5")

    assert main(["conform", *chosen]) == 1
    text = capsys.readouterr().out
    assert all(word in text for word in ("FAILED", "refused", "passed", "no_such_feature"))


def test_a_failure_is_shrunk_and_its_command_repeats_it(monkeypatch, capsys):
    enrol(monkeypatch)
    assert main(["conform", "trial", "--regular", "--json"]) == 1
    (failure,) = json.loads(capsys.readouterr().out)["failures"]
    reason, command = failure["reason"], shlex.split(failure["command"])
    assert command[-1] == "dtype=bfloat16,tokens=1,width=9"
    assert main(command[1:]) == 1
    out = capsys.readouterr().out
    assert reason in out and f"repeat with: {failure['command']}" in out
    assert "0 passed, 1 failed" in out


def test_cases_lie_on_both_sides_of_each_limit(monkeypatch):
    limits = AtMost("in_features", 777), MultipleOf("out_features", 11)
    kernel = enrol(monkeypatch, "linear", definitions.LinearKernel, limits=limits)
    listed = set(sampled(RECORDS["linear"]))
    results = [result for result in suite.run([kernel], "sample") if result.case not in listed]
    assert [(r.case.k, r.status) for r in results[:2]] == [(777, "passed"), (778, "refused")]
    assert [(r.case.n, r.status) for r in results[2:4]] == [(11, "passed"), (12, "refused")]


@pytest.mark.parametrize("limit", [AtMost("top_k", 300), AtMost("experts", 4)])
def test_a_size_that_bounds_a_limited_one_changes_with_it(monkeypatch, limit):
    results = suite.run(
        [enrol(monkeypatch, "route", definitions.RouteKernel, limits=(limit,))], "sample"
    )
    seen = {(getattr(r.case, limit.attribute), r.status) for r in results}
    assert seen >= {(limit.bound, "passed"), (limit.bound + 1, "refused")}
    assert not vk.notices()


def test_a_limit_that_no_case_reaches_is_reported(monkeypatch):
    limits = AtMost("top_k", 300), AtMost("experts", 32)
    suite.run([enrol(monkeypatch, "route", definitions.RouteKernel, limits=limits)], "sample")
    (notice,) = vk.notices()
    assert "route/trial is untried" in notice and "top_k=300" in notice


def test_a_limit_too_large_to_reach_is_tried_from_outside():
    results = suite.run(suite.matching(["sample/portable"]), "sample")
    assert [r.case.vocab_size for r in results if r.status == "refused"] == [2**30 + 1]


@pytest.mark.parametrize("op", RECORDS)
def test_the_sample_has_every_format_that_the_record_has(op):
    absent = replace(suite.matching([f"{op}/reference"])[0], features=("no_such_feature",))
    chosen = [result.case for result in suite.run([absent], "sample")]
    formats = [
        {format_of(RECORDS[op].spec(c)) for c in cases} for cases in (chosen, RECORDS[op].cases())
    ]
    assert formats[0] == formats[1]


@pytest.mark.parametrize("op", RECORDS)
def test_the_sample_has_every_option_in_a_case_that_is_not_empty(op):
    def options(cases):
        full = (
            vars(c)
            for c in cases
            if all(vars(c).get(n, 1) for n in ("tokens", "m", "rows", "lengths"))
        )
        return {item for c in full for item in c.items() if isinstance(item[1], bool | str)}

    assert options(sampled(RECORDS[op])) == options(RECORDS[op].cases())


def test_each_format_of_linear_is_sampled_with_one_wide_row_and_with_no_rows():
    cases = sampled(RECORDS["linear"])
    wide = {(c.dtype, c.weights) for c in cases if c.m == 1 and c.n > 800}
    assert wide == {(c.dtype, c.weights) for c in cases}
    empty = {(c.dtype, c.weights) for c in cases if c.m == 0}
    assert empty == {(c.dtype, c.weights) for c in RECORDS["linear"].cases() if c.m == 0}


def test_no_shape_of_router_is_sampled_only_without_tokens():
    record = RECORDS["route"]
    cases = sampled(record)
    assert {record.spec(c) for c in cases} == {record.spec(c) for c in cases if c.tokens}


CRASHES = """
import resource, signal, sys
from verikern import Kernel
from verikern.cli.main import main
from verikern.ops import catalog

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
crash = Kernel("rope", "portable", "trial", lambda *_: signal.raise_signal(signal.SIGILL))
catalog.KERNELS = (crash, *catalog.KERNELS)
main(sys.argv[1:])
"""


def test_a_crash_is_named_and_leaves_no_old_results(tmp_path):
    junit = tmp_path / "junit.xml"
    junit.write_text("<testsuites/>")
    command = [sys.executable, "-c", CRASHES, "conform", "trial", "--junit", str(junit)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, check=False)
    assert (done.returncode, junit.read_text()) == (-signal.SIGILL, "")
    case = sampled(RECORDS["rope"])[0]
    assert f"repeat with: verikern conform rope/trial --case {case.id}\n" in done.stderr


def test_an_id_runs_on_the_ops_that_have_such_a_case(capsys):
    assert (
        main(["conform", "reference", "--json", "--case", "dtype=bfloat16,tokens=1,width=9"]) == 0
    )
    found = json.loads(capsys.readouterr().out)
    ops = ["experts", "ungated_experts", "rms_norm", "gate", "add"]
    assert [cell["op"] for cell in found["matrix"]] == ops
    assert found["cases"]["passed"] == len(ops)


@pytest.mark.parametrize(
    ("args", "error"),
    [
        (["reference", "--case", "dtype=bfloat16,tokens=1,width=9"], None),
        (["reference", "--case", "dtype=bfloat16,tokens=1,wide=9"], "rms_norm: width is missing"),
        (["rope/reference", "--require", "reference"], None),
        (["rope/reference", "--require", "cuda"], "cuda was required, but did not run on hardware"),
        (["--require", "fastest"], "unknown backend 'fastest'"),
        (["linaer"], "no kernel matches 'linaer'"),
        (["rope", "--case", "nothing*"], "No case ran"),
        (["rope", "--case", "dtype=bfloat16,tokens=x"], "is not the id of a case"),
        (["rope", "--case", "dtype=float32,tokens=1,heads=1,head_dim=3"], "is not a valid call"),
        (["rope", "--junit", "/no/such/folder/junit.xml"], "No such file"),
    ],
)
def test_the_exit_status(args, error, capsys):
    assert main(["conform", *args]) == (1 if error else 0)
    assert (error or "") in capsys.readouterr().err


@pytest.mark.parametrize("count", [3, 100])
def test_the_shards_hold_each_case_once(monkeypatch, count):
    kernels = [enrol(monkeypatch, "rope", definitions.RopeKernel, limits=(AtMost("head_dim", 34),))]
    whole = [result.case.id for result in suite.run(kernels, "sample")]
    shards = [suite.run(kernels, "sample", shard=(i + 1, count)) for i in range(count)]
    assert sorted(result.case.id for shard in shards for result in shard) == sorted(whole)
    assert max(map(len, shards)) < len(whole) / 2


@pytest.mark.parametrize("shard", ["0/2", "3/2", "1", "1/0", "a/b"])
def test_a_bad_shard_is_refused(shard, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["conform", "--shard", shard])
    assert "is not I/N" in capsys.readouterr().err
