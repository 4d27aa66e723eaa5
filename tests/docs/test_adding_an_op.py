"""Follows docs/adding-an-op.md in a copy of the source."""

import os
import re
import runpy
import shutil
import subprocess
import sys

from pages import ROOT, examples_of

PAGE = ROOT / "docs/adding-an-op.md"

# A finder for the installed package, as an editable install has, would come before the copy.
PROGRAM = """
import importlib.machinery, shlex, sys
sys.meta_path.insert(0, importlib.machinery.PathFinder)
import torch
from verikern.cli.main import main
from verikern.conformance.shadow import Shadow, watch
from verikern.ops.catalog import select
from verikern.plugin import SquashSpec

assert [main(shlex.split(command)) for command in sys.argv[1:]] == [0, 0]
spec, shadow = SquashSpec(4, torch.float32), Shadow()
shadow.started = True
watch(select(spec).winner, spec, "logits", shadow).bind(*torch.randn(2, 3, 4), 30.0)()
(site,) = shadow.report().worst
assert (site.kernel, shadow.report().fault) == ("portable", None)
"""


def test_the_new_op_conforms_is_selected_and_is_watched(tmp_path):
    package, ignore = tmp_path / "verikern", shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "api", package, ignore=ignore)
    for folder in runpy.run_path(str(ROOT / "setup.py"))["FOLDERS"]:
        shutil.copytree(ROOT / folder, package / folder, ignore=ignore)
    edits = re.findall(r"```python no-run (\w+) (\S+)\n(.*?)```", PAGE.read_text(), re.DOTALL)
    for verb, name, code in edits:
        if verb == "add":
            head, marker, tail = (package / name).read_text().partition("\nDEFINITIONS =")
            code = head + code + marker + tail
        (package / name).write_text(code)
    commands = [example.text for example in examples_of(PAGE) if example.kind == "verikern"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    subprocess.run([sys.executable, "-c", PROGRAM, *commands], env=environment, check=True)
