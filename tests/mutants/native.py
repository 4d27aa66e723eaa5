"""A copy of the C++, built op by op for the best tier that this CPU runs whole."""

import os
import re
import shlex
import shutil
import subprocess
from collections import defaultdict
from functools import cache
from pathlib import Path

from verikern.accelerated.native import build
from verikern.conformance.harness.runner import why_not_here
from verikern.ops.catalog import KERNELS

CSRC = build.CPU.csrc
TIER = [
    tier
    for tier in build.TIERS
    if "ops" in tier.parts and not why_not_here(next(k for k in KERNELS if k.name == tier.name))
][-1]
#: These measure speed, start threads and define the arguments, and are no part of a kernel.
_NOT_KERNELS = {"ceiling.h", "abi.h", "team.h", "runtime.h"}
_ENTRY = re.compile(r"^VK_ENTRY\((\w+),.*?(?=^VK_ENTRY|^}  //)", re.MULTILINE | re.DOTALL)


class DoesNotCompile(Exception):
    pass


class NativeCopy:
    def __init__(self, work, *flags):
        self.work, self.csrc = work, shutil.copytree(CSRC, work / "csrc")
        self.compiler = [*shlex.split(os.environ.get("CXX") or "c++"), *build.CPU.FLAGS, "-w"]
        self.compiler += "-fvisibility=hidden", "-Og", f"-I{self.csrc}", *flags
        groups = defaultdict(list)
        for kernel in (kernel for kernel in KERNELS if kernel.name == TIER.name):
            (header,) = (file.stem for file in kernel.sources if file.parent.name == "ops")
            groups["products" if header in ("linear", "experts") else header].append(kernel)
        #: The files to compile for some kernels, the slowest last.
        self.units = [(self._files(name, own), own) for name, own in groups.items()]
        self.units.sort(key=lambda unit: {"attention": 1, "linear": 2}.get(unit[1][0].op, 0))
        self._objects = {}

    def _files(self, name, kernels):
        if name == "products":
            return [self.csrc / f"{stem}.cpp" for stem in ("tier_products", "pack", "unpack")]
        ops, entries = [k.op for k in kernels], _ENTRY.finditer((CSRC / "tier_ops.cpp").read_text())
        body = "".join(entry[0] for entry in entries if entry[1] in ops)
        text = f'#include "entry.h"\n#include "ops/{name}.h"\nnamespace vk::VK_TIER {{\n{body}}}\n'
        (file := self.csrc / f"tier_{name}.cpp").write_text(text)
        return [file]

    def _run(self, file, *arguments):
        is_tier = file.name.startswith("tier_")
        own = TIER.flags if is_tier else [f'-DVK_SOURCE_HASH="{build.CPU.source_hash()}"']
        result = subprocess.run([*self.compiler, *own, file, *arguments], capture_output=True)
        if result.returncode:
            raise DoesNotCompile(result.stderr.decode()[:500])
        return result.stdout.decode()

    @cache  # noqa: B019
    def lines_of(self, unit_file):
        """The lines of each of the tree's files that the preprocessor keeps for this one."""
        kept, path, number = defaultdict(set), None, 0
        for line in self._run(unit_file, "-E").split("\n"):
            if marker := re.match(r'# (\d+) "(.*)"', line):
                number, path = int(marker[1]) - 1, Path(marker[2])
            elif (number := number + 1) and line.strip() and path.is_relative_to(self.csrc):
                kept[CSRC / path.relative_to(self.csrc)].add(number)
        return kept

    def kernel_lines(self):
        lines = defaultdict(set)
        for unit_file in (file for files, _ in self.units for file in files):
            for file, numbers in self.lines_of(unit_file).items():
                # The packers take another tier's header, and use little of it.
                foreign = file.parent.name == "isa" and not unit_file.name.startswith("tier_")
                left_out = file.name in _NOT_KERNELS or file.name.startswith("tier_")
                if not (foreign or left_out):
                    lines[file] |= numbers
        return lines

    def _compile(self, file, suffix):
        self._run(file, "-c", "-o", target := self.work / f"{file.stem}{suffix}.o")
        return target

    def library(self, files, change=None):
        """The folder of a library with these units. It is replaced by the next."""
        objects = []
        for file in (*files, self.csrc / "runtime.cpp", self.csrc / "team.cpp"):
            if change and change.line in self.lines_of(file).get(change.file, ()):
                objects.insert(0, self._changed(file, change))
                continue
            if file not in self._objects:
                self._objects[file] = self._compile(file, "")
            objects.append(self._objects[file])
        recipe = build.CpuRecipe(self.work / "lib")
        recipe.folder.mkdir(exist_ok=True)
        recipe.report.write_text("{}")
        subprocess.run([*self.compiler, "-shared", *objects, "-o", recipe.library], check=True)
        return recipe

    def _changed(self, file, change):
        copy = self.csrc / change.file.relative_to(CSRC)
        copy.write_text(change.applied())
        try:
            return self._compile(file, "-changed")
        finally:
            shutil.copy(change.file, copy)
