import re
import runpy
from dataclasses import replace
from pathlib import Path

from verikern import plugin
from verikern.ops.catalog import KERNELS
from verikern.registry import AtMost

SCRIPT = runpy.run_path(str(Path(__file__).parents[2] / "docs/support_table.py"))
PAGE = SCRIPT["PAGE"].read_text(encoding="utf-8")


def test_it_is_current():
    assert SCRIPT["updated"](PAGE) == PAGE, "run: python docs/support_table.py"


def test_the_signatures_for_plugins_are_current_and_name_every_public_type():
    page = SCRIPT["PLUGINS"].read_text(encoding="utf-8")
    assert SCRIPT["with_signatures"](page) == page, "run: python docs/support_table.py"
    described = re.findall(r"^(?:class |\| `)(\w+)", page.partition("## The ops")[2], re.MULTILINE)
    assert set(plugin.__all__) == set(described) - {"Code"}


def test_it_follows_a_declaration():
    kernel = next(kernel for kernel in KERNELS if kernel.id == "rope/triton")
    kernel = replace(kernel, evidence="emulated")
    page = SCRIPT["updated"](PAGE, (replace(kernel, limits=(AtMost("head_dim", 7),)),))
    assert "\n| `triton` | `rope` | head_dim: at most 7 | no | emulated |\n\n<!--" in page
