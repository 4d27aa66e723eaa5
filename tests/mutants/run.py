"""Runs the default conformance sample on kernels whose source has one seeded change each.

Results are added to a file, so a run can be stopped and resumed, and its shards can share one.
"""

import os

os.environ |= {"TRITON_INTERPRET": "1", "OMP_NUM_THREADS": "1", "OMP_WAIT_POLICY": "passive"}

import argparse
import ast
import json
import random
import signal
import tempfile
import time
from collections import Counter
from functools import cache, partial
from math import inf
from pathlib import Path
from unittest import mock

import interpreted
from changes import candidates, changes_in
from native import DoesNotCompile, NativeCopy

from verikern.accelerated.native import build
from verikern.cli.flag_values import shard
from verikern.conformance.harness import runner, suite
from verikern.registry import accepts
from verikern.registry.sources import source_hash

SECONDS_FOR_A_CASE = 60  # longer is a hang


@cache
def sample_of(kernel):
    """Its questions, with their answers worked out here, so that every child inherits them."""
    asked = []

    def ask(kernel, question, guard_bytes):
        if accepts(kernel, question.spec):
            question.expected  # noqa: B018
            asked.append((kernel, question))
        return runner.Result(kernel, question.case, "passed")

    with mock.patch.object(suite, "ask", ask):
        suite.run([kernel], "sample")
    return asked


def first_failure(work, prepare, checks, seconds=inf):
    """Runs them in a child until one fails or the time is up. Returns that one, and how it did."""
    progress = work / "progress"
    if not (child := os.fork()):
        try:
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
            prepare()
            for number, (kernel, question) in enumerate(checks):
                progress.write_text(str(number))
                signal.alarm(SECONDS_FOR_A_CASE)
                if runner.ask(kernel, question).status == "failed":
                    os._exit(1)
                if time.process_time() > seconds:
                    break
            os._exit(0)
        finally:
            os._exit(2)
    if not (status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])):
        return None
    how = signal.Signals(-status).name if status < 0 else "failed" if status == 1 else "raised"
    return checks[int(progress.read_text())], how


def trials(native, work, change, seconds):
    """Checks that use the changed line, each with what runs them with a change or with none."""

    def interpret(change, checks):
        return first_failure(work, partial(interpreted.use_copy, work, change), checks, seconds)

    def execute(files, change, checks):
        use = partial(setattr, build, "CPU", native.library(files, change))
        return first_failure(work, use, checks)

    if change.file.suffix == ".py":
        try:
            ast.parse(change.applied())
        except SyntaxError as error:
            raise DoesNotCompile from error
        checks = [check for k in interpreted.kernels_with(change.file) for check in sample_of(k)]
        random.Random(0).shuffle(checks)  # so that every format comes early
        yield checks, interpret
    for files, kernels in native.units:
        if any(change.line in native.lines_of(file).get(change.file, ()) for file in files):
            yield [check for k in kernels for check in sample_of(k)], partial(execute, files)


def caught_by(native, work, change, seconds):
    for checks, run in trials(native, work, change, seconds):
        if found := run(change, checks):
            (kernel, question), how = found
            failure = f"{kernel.op} {how} at {question.case.id}"
            if run(None, [(kernel, question)]):
                raise SystemExit(f"even without a change, {failure}")
            return failure
    return None


def results_in(file):
    return [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []


def report(results):
    for result in sorted(results, key=lambda result: result["index"]):
        if not result["caught"]:
            print(f"{result['index']} survived: {result['change']}")
    for field in ("language", "kind"):
        caught = Counter(result[field] for result in results if result["caught"])
        for name, total in sorted(Counter(result[field] for result in results).items()):
            print(f"{name}: {caught[name]} of {total} caught")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--shard", type=shard, default=(1, 1), metavar="I/N")
    parser.add_argument("--folder", type=Path, default=Path("build/mutants"), help="for results")
    parser.add_argument("--again", type=int, nargs="+", metavar="INDEX", help="rerun only these")
    parser.add_argument(
        "--seconds",
        type=float,
        default=inf,
        help="a Triton mutant survives if it lasts this CPU time",
    )
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        native = NativeCopy(work := Path(folder))
        lines = native.kernel_lines() | interpreted.kernel_lines()
        changes = [change for file in sorted(lines) for change in changes_in(file, lines[file])]
        # Other kernels give other mutants, and other cases give other verdicts.
        judges = Path(suite.__file__).parents[1].rglob("*.py")
        name = f"seed-{args.seed}-of-{args.count}-{source_hash([*lines, *judges], args.seconds)}"
        file, (place, shards) = args.folder / f"{name}.jsonl", args.shard
        for index in args.again or range(place - 1, args.count, shards):
            if not args.again and any(result["index"] == index for result in results_in(file)):
                continue
            start = time.monotonic()
            for change in candidates(changes, args.seed, args.count, index):
                try:
                    caught = caught_by(native, work, change, args.seconds)
                except DoesNotCompile:
                    continue
                language = "Triton" if change.file.suffix == ".py" else "C++"
                result = {"index": index, "language": language, "kind": change.kind}
                result |= {"change": str(change), "caught": caught}
                with file.open("a") as results:
                    results.write(f"{json.dumps(result)}\n")
                print(f"{index} {time.monotonic() - start:.0f} s {change}\n  {caught}", flush=True)
                break
    report({result["index"]: result for result in results_in(file)}.values())


if __name__ == "__main__":
    main()
