"""Takes real calls down Triton's GPU path as far as it goes without a GPU: all but the launch.

So arguments are specialized, and kernels compiled, exactly as a GPU's would be. A process that has
imported triton for its interpreter cannot compile, so this runs in a new one.
"""

import json
import os
import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import torch
from triton_compile import TARGETS, Usage, _measure


def launches(cases, targets=tuple(TARGETS)) -> dict[str, list[tuple[str, Usage]]]:
    """For each target, the name and usage of every launch of these (op, conformance case)."""
    environment = {name: v for name, v in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    jobs = json.dumps([(op, case.id) for op, case in cases])
    command = [sys.executable, __file__, *targets]
    result = subprocess.run(command, input=jobs, capture_output=True, text=True, env=environment)
    assert result.returncode == 0, result.stderr
    found = json.loads(result.stdout.splitlines()[-1])
    return {t: [(name, Usage(*used)) for name, used in found[t]] for t in targets}


def compile_instead_of_launching(target, on_compiled):
    import triton
    from triton.backends.compiler import GPUTarget

    driver = SimpleNamespace(
        get_current_device=lambda: target,  # a kernel keeps its variants by device
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget(*TARGETS[target]),
    )
    triton.runtime.driver.set_active(driver)

    def launch(kernel, grid, *arguments, **options):
        # Triton 3.9 warns of a launch that leaves it out, since 3.10 changes the default.
        assert "enable_fp_fusion" in options, kernel
        on_compiled(kernel.run(*arguments, grid=grid, warmup=True, **options))

    triton.JITFunction.__getitem__ = lambda kernel, grid: partial(launch, kernel, grid)


def _run(jobs, target):
    from verikern.conformance.harness.buffers import Buffers
    from verikern.conformance.harness.runner import RECORDS, Question
    from verikern.ops.catalog import CPU, KERNELS

    found = []
    torch.version.hip = "any" if TARGETS[target][0] == "hip" else None
    compile_instead_of_launching(target, lambda k: found.append((k.name, _measure(k))))
    for op, case_id in jobs:
        kernel = next(k for k in KERNELS if k.id == f"{op}/triton")
        q = Question(op, RECORDS[op].parse(case_id))
        q.record.bind(kernel.factory(q.spec, CPU), q.case, q.inputs, Buffers(CPU, q.case.strided))()
    return found


if __name__ == "__main__":
    jobs = json.load(sys.stdin)
    print(json.dumps({target: _run(jobs, target) for target in sys.argv[1:]}))
