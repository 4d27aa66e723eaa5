"""Rewrites the support table of selection.md from the kernels' own declarations."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from verikern.accelerated.triton.kernels import INTERPRETER
from verikern.ops.catalog import KERNELS
from verikern.registry import Kernel
from verikern.registry.selection import rank

PAGE = Path(__file__).with_name("selection.md")
_TABLE = re.compile(r"(?<=<!-- generated -->\n)(?s:.*?)(?=<!-- end -->)")
_HEAD = "kernels", "ops", "limits", "invariant", "evidence"

Row = tuple[str, ...]


def updated(page: str, kernels: tuple[Kernel, ...] = KERNELS) -> str:
    """Ops that declare the same share a row, and so do kernels."""
    best_first = sorted((kernel for kernel in kernels if kernel.name != INTERPRETER), key=rank)
    by_ops = _merged((f"`{k.op}`", f"`{k.name}`", *_declared(k)) for k in best_first)
    rows = _merged((name, ops, *rest) for ops, name, *rest in by_ops)
    head, *body = (f"| {' | '.join(row)} |" for row in (_HEAD, *rows))
    before, after = _TABLE.split(page)
    return "\n".join([before, head, "|---" * len(_HEAD) + "|", *body, "", after])


def _declared(kernel: Kernel) -> Row:
    limits = "; ".join(f"{limit.attribute}: {limit.requirement}" for limit in kernel.limits)
    return limits or "none", "yes" if kernel.invariant else "no", kernel.evidence


def _merged(rows: Iterable[Row]) -> list[Row]:
    """Joins the first cells of rows whose others are equal."""
    firsts: dict[Row, list[str]] = defaultdict(list)
    for row in rows:
        firsts[row[1:]].append(row[0])
    return [(", ".join(cells), *rest) for rest, cells in firsts.items()]


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
