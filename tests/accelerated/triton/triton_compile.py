"""Compiles Triton kernels for GPUs that are not here, and reports their registers and spills.

A process that has imported triton for its interpreter cannot compile, so this runs in a new one.
"""

import json
import os
import pickle
import re
import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

TARGETS = {"sm_80": ("cuda", 80, 32), "sm_90": ("cuda", 90, 32), "gfx942": ("hip", "gfx942", 64)}
#: Of one program, in bytes. sm_86 and sm_89 run sm_80's code, and have the least.
SHARED_MEMORY = {"sm_80": 99 << 10, "sm_90": 227 << 10, "gfx942": 64 << 10}
MATRIX_INSTRUCTIONS = {"sm_80": "mma", "sm_90": "mma|wgmma", "gfx942": "v_mfma"}


class Usage(NamedTuple):
    registers: int
    #: Bytes of a thread's memory that is not registers. Any spill is in here.
    scratch: int
    #: Bytes of a program's shared memory.
    shared: int
    #: The names of the instructions in its PTX or AMD assembly.
    instructions: list[str]


class Variant(NamedTuple):
    """A kernel, as "module:name", and its arguments as a launch would specialize them.

    An argument is a type ("*bf16", "i32"), followed by ":16" if it is known to be a multiple of
    16; or a constant; or for a named tuple ("module:class", [its arguments]).
    """

    kernel: str
    arguments: list
    options: dict


def usage(variants: list[Variant], target: str) -> list[Usage]:
    environment = {name: v for name, v in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    result = subprocess.run(
        [sys.executable, __file__, target],
        input=pickle.dumps([tuple(variant) for variant in variants]),
        capture_output=True,
        env=environment,
    )
    assert result.returncode == 0, result.stderr.decode()
    return [Usage(*entry) for entry in json.loads(result.stdout.splitlines()[-1])]


def _find(name):
    module, attribute = name.split(":")
    return getattr(import_module(module), attribute)


def _compile(name, arguments, options, target):
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    constants, attributes = {}, {}

    def type_of(argument, path):
        if isinstance(argument, tuple):
            kind, parts = argument
            return _find(kind)(*(type_of(part, (*path, i)) for i, part in enumerate(parts)))
        if not isinstance(argument, str):
            constants[path] = argument
            return "constexpr"
        if argument.endswith(":16"):
            attributes[path] = [["tt.divisibility", 16]]
        return argument.removesuffix(":16")

    kernel = _find(name)
    types = [type_of(argument, (i,)) for i, argument in enumerate(arguments)]
    signature = dict(zip(kernel.arg_names, types, strict=True))
    source = ASTSource(kernel, signature, constants, attributes)
    return triton.compile(source, target=GPUTarget(*TARGETS[target]), options=options)


def _measure(compiled) -> Usage:
    import triton

    asm = compiled.asm
    source = asm["amdgcn" if "amdgcn" in asm else "ptx"]
    names = re.findall(r"^\s+(?:@!?%p\d+\s+)?([a-z][\w.]+)", source, re.MULTILINE)
    rest = compiled.metadata.shared, sorted(set(names))

    def number(label, text):
        return int(re.search(rf"{label}:\s*(\d+)", text)[1])

    if "amdgcn" in asm:
        scratch = number("private_segment_fixed_size", source)
        return Usage(number("vgpr_count", source), scratch, *rest)
    with tempfile.TemporaryDirectory() as folder:
        (cubin := Path(folder, "kernel.cubin")).write_bytes(asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin]
        text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return Usage(number("REG", text), number("STACK", text) + number("LOCAL", text), *rest)


if __name__ == "__main__":
    jobs = pickle.load(sys.stdin.buffer)
    print(json.dumps([_measure(_compile(*job, sys.argv[1])) for job in jobs]))
