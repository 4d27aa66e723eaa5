"""Runs some kernels' cases, unsampled. `verikern conform` has the reports."""

import argparse
import sys
from collections import Counter
from collections.abc import Sequence

from .harness import suite
from .harness.buffers import GUARD_BYTES
from .harness.runner import name_crashes, why_not_here


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m verikern.conformance", description=__doc__)
    parser.add_argument("kernels", nargs="*", default=["*"], help="such as linear/avx2 or '*/avx2'")
    parser.add_argument("--case", default="*", help="a case's id, or a pattern")
    parser.add_argument("--slow", action="store_true", help="add the long tail and real sizes")
    parser.add_argument("--no-guards", action="store_true", help="leave guarding to a sanitizer")
    args = parser.parse_args(argv)
    guard_bytes = 0 if args.no_guards else GUARD_BYTES

    extent: suite.Extent = "all" if args.slow else "regular"
    name_crashes()
    try:
        return _run(args.kernels, extent, args.case, guard_bytes)
    except ValueError as error:
        print(error, file=sys.stderr)
        return 2


def _run(patterns: Sequence[str], extent: suite.Extent, only: str, guard_bytes: int) -> int:
    total: Counter[str] = Counter()
    for kernels in suite.by_op(suite.matching(patterns), only):
        results = suite.run(kernels, extent, only, guard_bytes)
        for failure in suite.shrunk_failures(results, only, guard_bytes):
            print(failure)
        for kernel in kernels:
            if why := why_not_here(kernel):
                print(f"{kernel.id}: unavailable: {why}")
            elif own := [result for result in results if result.kernel is kernel]:
                counts = Counter(result.status for result in own)
                total.update(counts)
                tally = ", ".join(f"{count} {status}" for status, count in counts.items())
                used = max(result.used for result in own)
                print(f"{kernel.id}: {tally}; {used:.0%} of the budget used", flush=True)
    if not total["passed"] and not total["failed"]:
        print(suite.NOTHING_RAN, file=sys.stderr)
        return 2
    return 1 if total["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
