"""Runs some kernels' cases, or repeats one that failed."""

import argparse
import sys
from collections import Counter
from collections.abc import Sequence
from fnmatch import fnmatchcase

from ..ops.catalog import KERNELS
from .buffers import GUARD_BYTES
from .records import RECORDS
from .runner import check, why_not_here


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m verikern.conformance", description=__doc__)
    parser.add_argument("kernels", nargs="*", default=["*"], help="such as linear/avx2 or '*/avx2'")
    parser.add_argument("--case", default="*", help="a case's id, or a pattern")
    parser.add_argument("--slow", action="store_true", help="add the long tail of cases")
    parser.add_argument("--no-guards", action="store_true", help="leave guarding to a sanitizer")
    args = parser.parse_args(argv)
    guard_bytes = 0 if args.no_guards else GUARD_BYTES

    total: Counter[str] = Counter()
    for kernel in KERNELS:
        if not any(fnmatchcase(kernel.id, pattern) for pattern in args.kernels):
            continue
        if why := why_not_here(kernel):
            print(f"{kernel.id}: unavailable: {why}")
            continue
        record = RECORDS[kernel.op]
        tail = [case for case in record.slow_cases() if args.slow or case.id == args.case]
        cases = [case for case in (*record.cases(), *tail) if fnmatchcase(case.id, args.case)]
        if not (results := [check(kernel, case, guard_bytes) for case in cases]):
            continue
        for result in results:
            if result.status == "failed":
                print(result)
        counts = Counter(result.status for result in results)
        total.update(counts)
        tally = ", ".join(f"{count} {status}" for status, count in counts.items())
        used = max(result.used for result in results)
        print(f"{kernel.id}: {tally}; {used:.0%} of the budget used", flush=True)
    if not total["passed"] and not total["failed"]:
        print("No case ran: none matches, or no matching kernel can run it.", file=sys.stderr)
        return 2
    return 1 if total["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
