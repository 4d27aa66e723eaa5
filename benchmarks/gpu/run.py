"""Builds verikern offline, runs the GPU's conformance, tests and benchmarks, and writes a report.

The exit status is 1 unless every step passed. A missed speed target is reported, and fails nothing.
"""

import argparse
import json
import os
import re
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import report
from steps import ROOT, Step, run

BENCHMARKS = ("decode", "moe", "kv", "sampler")
VERIKERN = sys.executable, "-c", "from verikern.cli.main import main; raise SystemExit(main())"
MEASURE = sys.executable, ROOT / "benchmarks/gpu_measure.py"

_CHECK = """import psutil, pytest, setuptools, torch, transformers, triton
if not torch.cuda.is_available():
    raise SystemExit(f"torch {torch.__version__} finds no GPU; --rehearse runs on the CPU")"""
# Enough to outweigh the start of a process; fewer where each case may compile several kernels.
_CASES_IN_A_SHARD = defaultdict(lambda: 80, {"attention/triton": 20, "experts/triton": 40})
_SHARE_FOR_BENCHMARKS = 0.25  # of the time
_SEES_A_GPU = re.compile(r"cuda\.is_available|why_no_gpu|device_for")
_LEFT_OUT = ("conformance", "docs")  # the first has steps of its own; the other needs the extras
_NO_TESTS = 5  # pytest's exit status when a whole file is skipped


def main() -> int:
    args, start = _arguments(), time.monotonic()
    end, logs = start + 60 * args.minutes, args.output / "logs"
    environment = {"HF_HUB_OFFLINE": "1", "TRITON_INTERPRET": str(int(args.rehearse))}
    environment["VERIKERN_BACKEND"] = "auto"
    steps: list[Step] = []

    def phase(own: list[Step], jobs: int = 1, deadline: float = end, **more: str) -> bool:
        steps.extend(own)
        run(own, jobs, deadline, logs, environment | more)
        report.write(steps, args.output, time.monotonic() - start, args.rehearse)
        return all(step.status == "passed" for step in own)

    ready = args.rehearse or phase([Step("check", "GPU", [sys.executable, "-c", _CHECK])])
    if ready and not args.installed:
        ready = phase([_build(site := ROOT / "build/gpu-site")])
        paths = str(site), os.environ.get("PYTHONPATH")
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    machine = _measurement("machine", "machine", args.rehearse)
    if ready and phase([machine]):
        # A first round of the benchmarks fills Triton's cache while there are cores to spare.
        warmed = BENCHMARKS[-1:] if args.rehearse else BENCHMARKS
        together = [_measurement("warm-up", name, args.rehearse) for name in warmed]
        together += _tests(logs, args.rehearse)
        together += _conformance(machine.details["cases"], args.rehearse)
        deadline = end - 60 * args.minutes * _SHARE_FOR_BENCHMARKS
        phase(together, args.jobs, deadline, OMP_NUM_THREADS="1")
        phase([_measurement("benchmark", name, args.rehearse) for name in BENCHMARKS])
    print(f"\n{report.verdict(steps)} The report is {args.output / 'report.md'}")
    for step in steps:
        if step.status == "failed":
            last = (logs / step.log).read_text().strip().splitlines()[-1]
            print(f"  {logs / step.log}: {last}", file=sys.stderr)
    return int(any(step.status != "passed" for step in steps))


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="benchmarks/gpu.sh", description=__doc__)
    flag, cores = parser.add_argument, len(os.sched_getaffinity(0))
    flag("--output", type=Path, default=ROOT / "build/gpu", help="a folder; default build/gpu")
    flag("--minutes", type=float, default=7.75, help="the time limit; default %(default)s")
    flag("--jobs", type=int, default=min(cores, 16), help="processes at once; default %(default)s")
    flag("--installed", action="store_true", help="use the installed verikern; build nothing")
    flag("--rehearse", action="store_true", help="a few steps of each kind, small and on the CPU")
    args = parser.parse_args()
    if args.jobs < 1 or not 0 < args.minutes < 10**4:
        parser.error("--jobs must be at least 1, and --minutes above 0 and below 10000")
    args.output = args.output.resolve()
    try:
        (args.output / "logs").mkdir(parents=True, exist_ok=True)
        (args.output / "report.md").write_text("")
    except OSError as error:
        parser.error(f"cannot write to {args.output}: {error.strerror}")
    return args


def _build(site: Path) -> Step:
    offline = "--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"
    pip = sys.executable, "-m", "pip", "install", *offline
    return Step("build", "verikern", [*pip, "--upgrade", "--target", site, ROOT])


def _measurement(kind: str, name: str, rehearse: bool) -> Step:
    command = [*MEASURE, name, *["--rehearse"] * rehearse]
    return Step(kind, name, command, lambda code, out: (code == 0, json.loads(out)))


def _conformance(cases: dict[str, int], rehearse: bool) -> Iterator[Step]:
    """Every case of every GPU kernel. Kernels take turns, so a run that is cut off has met each."""
    counts = {kernel: -(-total // _CASES_IN_A_SHARD[kernel]) for kernel, total in cases.items()}
    if rehearse:
        counts = {"rope/triton_interpreter": 2}
    shards = ((place, kernel) for kernel, count in counts.items() for place in range(count))
    for place, kernel in sorted(shards, key=lambda shard: shard[0] / counts[shard[1]]):
        shard = f"{place + 1}/{counts[kernel]}"
        command = [*VERIKERN, "conform", kernel, "--all", "--json", "--shard", shard]
        yield Step("conformance", f"{kernel} {shard}", command, judge_conformance)


def judge_conformance(code: int, out: str) -> tuple[bool, dict[str, Any]]:
    """The command fails if every case is outside a kernel's limits, as a whole shard may be.

    A kernel that cannot run here has only unavailable cases, and fails. Beside others, such a case
    is one that the GPU's memory had no room for, which is no fault of the kernel's.
    """
    data = json.loads(out)
    counts = data["cases"]
    absent = counts["unavailable"] and not (counts["passed"] or counts["refused"])
    return not (counts["failed"] or absent) and (code == 0 or not counts["passed"]), data


def _tests(logs: Path, rehearse: bool) -> Iterator[Step]:
    """Those that behave differently with a GPU, but for those that only compile for others."""
    chosen = {"tests/ops/layers/sampler": "triton and not compiles"}
    for path in sorted(ROOT.glob("tests/**/test_*.py")):
        if path.relative_to(ROOT).parts[1] not in _LEFT_OUT and _SEES_A_GPU.search(
            path.read_text()
        ):
            chosen[str(path.relative_to(ROOT))] = "not compile"
    if rehearse:
        chosen = {"tests/accelerated/triton/test_triton_rowwise.py": "outside"}
    for name, names in chosen.items():
        (junit := logs / f"{Path(name).stem}.xml").unlink(missing_ok=True)
        options = "-q", "-ra", "-p", "no:cacheprovider", f"--junitxml={junit}"
        command = [sys.executable, "-m", "pytest", name, "-k", names, *options]
        yield Step("tests", name, command, partial(_judge_tests, junit))


def _judge_tests(junit: Path, code: int, _: str) -> tuple[bool, dict[str, Any]]:
    totals = ElementTree.parse(junit).getroot()[0].attrib
    failed, skipped = int(totals["failures"]) + int(totals["errors"]), int(totals["skipped"])
    passed = int(totals["tests"]) - failed - skipped
    return code in (0, _NO_TESTS), {"passed": passed, "failed": failed, "skipped": skipped}


if __name__ == "__main__":
    sys.exit(main())
