"""Checks a few cases of each op and weight format on the C++ kernel that this CPU is given.

Prints the kernel's id and the format for each.
"""

import sys
from collections import defaultdict

from verikern.conformance.harness.runner import check
from verikern.conformance.records import RECORDS
from verikern.ops.catalog import KERNELS, describe
from verikern.registry import resolve

CASES_OF_EACH = 4  # an emulator is slow
NATIVE = [kernel for kernel in KERNELS if kernel.device_type == "cpu"]

if __name__ == "__main__":
    chosen = defaultdict(list)
    for record in RECORDS.values():
        for case in record.cases():
            spec = record.spec(case)
            if kernel := resolve(NATIVE, spec, describe()).winner:
                chosen[kernel, getattr(spec, "quantization", None)].append(case)
    for (kernel, quantization), cases in chosen.items():
        for case in cases[:: len(cases) // CASES_OF_EACH + 1]:
            if (result := check(kernel, case)).status != "passed":
                sys.exit(str(result))
        print(kernel.id, quantization)
