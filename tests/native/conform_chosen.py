"""Checks a few cases of each op on the C++ kernel that this CPU is given, and prints its id."""

import sys

from verikern.conformance.records import RECORDS
from verikern.conformance.runner import check
from verikern.ops.catalog import KERNELS, describe
from verikern.registry import resolve

CASES_PER_OP = 5  # an emulator is slow
NATIVE = [kernel for kernel in KERNELS if kernel.device_type == "cpu"]

if __name__ == "__main__":
    for record in RECORDS.values():
        chosen = [(resolve(NATIVE, record.spec(c), describe()).winner, c) for c in record.cases()]
        chosen = [(kernel, case) for kernel, case in chosen if kernel]
        for kernel, case in chosen[:: len(chosen) // CASES_PER_OP + 1]:
            if (result := check(kernel, case)).status != "passed":
                sys.exit(str(result))
            print(kernel.id)
