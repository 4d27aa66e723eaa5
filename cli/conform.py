import os
from argparse import Namespace
from pathlib import Path

from tqdm import tqdm

from ..conformance.harness import suite
from ..conformance.harness.buffers import GUARD_BYTES
from ..conformance.harness.matrix import Matrix
from ..conformance.harness.recording import record
from ..conformance.harness.runner import Question, Result, ask, name_crashes
from ..conformance.shadow import files
from ..ops.catalog import kernels, plugins
from ..registry import Kernel
from ..registry.selection import check_backend_name
from . import shared


def run(args: Namespace) -> None:
    if args.junit:  # a bad path fails now, and a crash leaves no earlier run's results
        Path(args.junit).write_bytes(b"")
    if args.record and (args.replay or args.case != "*" or args.shard != (1, 1)):
        raise ValueError("--record takes a whole run, and not --case, --replay or --shard")
    if args.record and (args.record.is_dir() or not os.access(args.record.parent, os.W_OK)):
        raise ValueError(f"--record cannot write the file {args.record}")
    for backend in set(args.require) - {kernel.name for kernel in kernels()}:
        check_backend_name(backend)
    name_crashes()
    saved = files.load(Path(args.replay)) if args.replay else None
    matrix = _replayed(saved, args) if saved else _checked(args)
    if args.json:
        shared.print_json(matrix.as_data() | ({"saved": str(saved.fault)} if saved else {}))
    else:
        print(f"Saved at {saved.fault}\n\n" if saved else "", matrix.as_text(), sep="")
    _conclude(matrix, args)


def _checked(args: Namespace) -> Matrix:
    results: list[Result] = []
    groups = suite.by_op(_matching(args.kernels or ["*"]), args.case)
    extent: suite.Extent = "all" if args.all else "regular" if args.regular else "sample"
    guard_bytes = 0 if args.no_guards else GUARD_BYTES
    for group in tqdm(groups, unit=" ops", disable=None):
        results += suite.run(group, extent, args.case, guard_bytes, args.shard)
    failures = suite.shrunk_failures(results, args.case, guard_bytes)
    if args.record:
        record(args.record, results, extent, args.emulator)
    return Matrix(results, list(failures), plugins().errors, args.emulator)


def _replayed(saved: files.SavedCall, args: Namespace) -> Matrix:
    site = saved.fault.site
    chosen = [k for k in _matching(args.kernels or [f"{site.op}/{site.kernel}"]) if k.op == site.op]
    question = Question(site.op, saved.case, saved.inputs, ("--replay", args.replay))
    results = [ask(kernel, question) for kernel in chosen]
    failures = [result for result in results if result.status == "failed"]
    return Matrix(results, failures, {}, args.emulator)


def _matching(patterns: list[str]) -> list[Kernel]:
    for pattern in patterns:
        if why := plugins().errors.get(pattern):
            raise ValueError(f"the plug-in {pattern} is unavailable: {why}")
        if not suite.matching([pattern]):
            raise ValueError(f"no kernel matches {pattern!r}; `verikern info` lists them")
    return suite.matching(patterns)


def _conclude(matrix: Matrix, args: Namespace) -> None:
    unmet = [backend for backend in args.require if not matrix.ran_on_hardware(backend)]
    if args.junit:
        matrix.as_junit(unmet).write(args.junit, encoding="utf-8", xml_declaration=True)
    if matrix.failures:
        raise ValueError(f"{', '.join(failure.kernel.id for failure in matrix.failures)} failed")
    if unmet:
        raise ValueError(f"{', '.join(unmet)} was required, but did not run on hardware")
    if not matrix.counts["passed"]:
        raise ValueError("No case ran: none matches, or no matching kernel can run it.")
