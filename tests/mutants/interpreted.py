"""A copy of the Triton kernels, which run in the interpreter."""

import ast
import shutil
import sys

from verikern.accelerated import triton
from verikern.accelerated.native.build import ACCELERATED
from verikern.ops.catalog import KERNELS
from verikern.registry.sources import with_dependencies

FOLDER = ACCELERATED / "triton"


def kernel_lines():
    """The bodies of the kernels. Much of interpreter_safe.py runs only on a GPU."""
    files = (file for file in FOLDER.rglob("*.py") if file.name != "interpreter_safe.py")
    return {file: set(_bodies(ast.parse(file.read_text()))) for file in files}


def _bodies(module):
    for node in module.body:
        if "triton.jit" in "".join(map(ast.unparse, getattr(node, "decorator_list", ()))):
            first = node.body[bool(ast.get_docstring(node))]
            yield from range(first.lineno, node.end_lineno + 1)


def kernels_with(file):
    own = (kernel for kernel in KERNELS if kernel.name == "triton_interpreter")
    return [kernel for kernel in own if file in with_dependencies(kernel.sources)]


def use_copy(work, change):
    """In this process, from now on. The change may be None."""
    copy = shutil.copytree(FOLDER, work / "triton", dirs_exist_ok=True)
    if change:
        (copy / change.file.relative_to(FOLDER)).write_text(change.applied())
    sys.dont_write_bytecode, triton.__path__ = True, [str(copy)]
    for name in [name for name in sys.modules if name.startswith(f"{triton.__name__}.")]:
        del sys.modules[name]
