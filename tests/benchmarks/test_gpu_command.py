"""benchmarks/gpu.sh, as far as a CPU can show."""

import importlib
import json
import os
import runpy
import subprocess
import sys
import time
from pathlib import Path

import pytest

from verikern.conformance.harness import suite
from verikern.ops.catalog import KERNELS

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS / "gpu")
    return importlib.import_module("run")


def gpu_sh(folder, *flags):
    environment = os.environ | {"PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": ""}
    command = [BENCHMARKS / "gpu.sh", "--output", folder, *flags]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.mark.slow
def test_a_rehearsal_reports_every_kind_of_step(tmp_path):
    done = gpu_sh(tmp_path, "--rehearse", "--installed", "--jobs", "2")
    assert done.returncode == 0, done.stdout + done.stderr
    steps = json.loads((tmp_path / "report.json").read_text())["steps"]
    measured = {step["name"]: step["details"] for step in steps if step["kind"] == "benchmark"}
    assert set(measured) == {"decode", "moe", "kv", "sampler"}
    assert set(measured["decode"]["tokens_per_second"]) == {"verikern", "transformers"}
    report = (tmp_path / "report.md").read_text()
    assert report.startswith("# A rehearsal on the CPU")
    assert "| rope/triton_interpreter | 2 of 2 |" in report and "| emulated |" in report
    assert [step["details"]["passed"] > 0 for step in steps if step["kind"] == "tests"] == [True]


def test_without_a_gpu_it_stops_before_the_build(tmp_path):
    done = gpu_sh(tmp_path)
    assert done.returncode == 1 and "finds no GPU; --rehearse" in done.stderr
    steps = json.loads((tmp_path / "report.json").read_text())["steps"]
    assert [(step["kind"], step["status"]) for step in steps] == [("check", "failed")]


def test_an_unwritable_output_is_refused(tmp_path):
    (tmp_path / "file").touch()
    done = gpu_sh(tmp_path / "file/report")
    assert done.returncode == 2 and "cannot write to" in done.stderr


def test_a_crash_and_a_hang_cost_only_their_own_steps(script, tmp_path):
    def step(name, code):
        return script.Step("conformance", name, ["sh", "-c", code], script.judge_conformance)

    def printing(**counts):
        cases = dict.fromkeys(("passed", "failed", "refused", "unavailable"), 0) | counts
        return f"echo '{json.dumps({'cases': cases, 'matrix': []})}'"

    steps = [
        step("a 1/2", "echo dying; kill -9 $$"),
        step("a 2/2", printing(passed=3)),
        step("b 1/3", printing(refused=2) + "; exit 1"),
        step("b 2/3", printing(passed=1, failed=1) + "; exit 1"),
        step("b 3/3", printing(unavailable=2) + "; exit 1"),
        step("no-room 1/3", printing(passed=4, unavailable=1)),
        step("no-room 2/3", printing(refused=1, unavailable=1) + "; exit 1"),
        step("no-room 3/3", printing(passed=1, failed=1, unavailable=1) + "; exit 1"),
        step("c 1/2", "exec sleep 60"),
        step("c 2/2", printing(passed=1)),
    ]
    script.run(steps, 1, time.monotonic() + 2, tmp_path, {})
    statuses = "failed", "passed", "passed", "failed", "failed"
    statuses += "passed", "passed", "failed", "out of time", "not started"
    assert tuple(step.status for step in steps) == statuses
    assert (tmp_path / steps[0].log).read_text().endswith("dying\n")
    script.report.write(steps, tmp_path, 2, rehearsal=False)
    report = (tmp_path / "report.md").read_text()
    assert "| a | 1 of 2 | 3 | 0 | 0 |" in report and "| b | 3 of 3 | 1 | 1 | 2 |" in report
    assert "| no-room | 3 of 3 | 5 | 1 | 1 | 3 |" in report
    assert "- conformance c 2/2: not started\n" in report


@pytest.fixture(scope="module")
def machine():
    return runpy.run_path(str(BENCHMARKS / "gpu_measure.py"))["machine"]("cpu", False)[1]


def test_a_kernels_count_is_that_of_the_cases_that_its_shards_share(machine, monkeypatch):
    monkeypatch.setattr(suite, "ask", lambda kernel, question, guard_bytes: question.case)
    monkeypatch.setattr(suite, "why_not_here", lambda kernel: "")
    (kernel,) = suite.matching(["kv_copy/cuda"])
    monkeypatch.setattr(suite, "at_limits", lambda kernel: ())  # extras for the first shard
    asked = [case for place in (1, 2) for case in suite.run([kernel], "all", shard=(place, 2))]
    assert machine["cases"][kernel.id] == len(asked)


def test_every_gpu_kernel_and_test_has_its_steps(script, machine, tmp_path):
    shards = [step.name.split() for step in script._conformance(machine["cases"], False)]
    for kernel in (kernel for kernel in KERNELS if kernel.device_type == "cuda"):
        own = [shard for name, shard in shards if name == kernel.id]
        assert own == [f"{i + 1}/{len(own)}" for i in range(len(own))] != []
    tests = {step.name for step in script._tests(tmp_path, False)}
    names = "cuda/test_captured_calls", "triton/test_triton_products", "triton/test_triton_rowwise"
    assert tests >= {f"tests/accelerated/{name}.py" for name in names}
