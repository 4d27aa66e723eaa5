"""Runs commands side by side, each in its own process and before a deadline.

A kernel that faults leaves its process unable to use the GPU, and so costs only its own step.
"""

import os
import shlex
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]


@dataclass
class Step:
    kind: str
    name: str
    command: Sequence[object]
    #: From its exit status and its stdout to whether it passed, and what the report shows of it.
    judge: Callable[[int, str], tuple[bool, dict[str, Any]]] = lambda code, _: (code == 0, {})
    status: str = "not started"
    seconds: float = 0.0
    details: dict[str, Any] = field(default_factory=dict)

    @property
    def log(self) -> str:
        return "-".join([self.kind, *self.name.replace("/", " ").split()]) + ".log"


def run(
    steps: Sequence[Step], jobs: int, deadline: float, logs: Path, environment: Mapping[str, str]
) -> None:
    """Gives each step its result. `deadline` is on `time.monotonic`'s clock."""
    pool = ThreadPoolExecutor(jobs)
    try:
        list(pool.map(lambda step: _run(step, deadline, logs, environment), steps))
    finally:
        pool.shutdown(cancel_futures=True)


def _run(step: Step, deadline: float, logs: Path, environment: Mapping[str, str]) -> None:
    start, command = time.monotonic(), list(map(str, step.command))
    if start >= deadline:
        return
    # Files and not pipes, so that what a killed step wrote is kept.
    with open(logs / step.log, "w") as log, open(out := logs / f"{step.log}.out", "w") as stdout:
        print(shlex.join(command), file=log, flush=True)
        given = {"cwd": ROOT, "env": {**os.environ, **environment}, "stdin": subprocess.DEVNULL}
        try:
            done = subprocess.run(
                command, stdout=stdout, stderr=log, timeout=deadline - start, **given
            )
        except subprocess.TimeoutExpired:
            done = None
        log.write(text := out.read_text(errors="replace"))
    out.unlink()
    step.status, step.seconds = "out of time", time.monotonic() - start
    if done:
        try:
            passed, step.details = step.judge(done.returncode, text)
        except (ValueError, OSError, SyntaxError):  # it ended before it gave its results
            passed = False
        step.status = "passed" if passed else "failed"
    print(f"{step.status:<12}{step.seconds:>4.0f} s  {step.kind} {step.name}", flush=True)
