"""What shadow mode has found."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple


class Site(NamedTuple):
    """Where in a model a kernel runs."""

    #: None outside the layers.
    layer: int | None
    op: str
    #: Tells apart a layer's kernels of one op, such as "qkv" and "out".
    role: str
    kernel: str


@dataclass(frozen=True)
class Fault:
    #: Steps count from 1; 0 is loading.
    step: int
    site: Site
    problem: str
    #: The saved call; None if it could not be written.
    file: Path | None = None

    def __str__(self) -> str:
        layer, op, role, kernel = self.site
        where = "outside the layers" if layer is None else f"layer {layer}"
        text = f"step {self.step}, {where}, op {op} ({role}), kernel {kernel}: {self.problem}"
        if self.file is None:
            return text
        return f"{text}\n  replay with: verikern conform --replay {shlex.quote(str(self.file))}"


@dataclass(frozen=True)
class Report:
    calls: int
    #: The largest share of its error budget that any row has taken; over 1 is a fault.
    worst: Mapping[Site, float]
    #: The first one.
    fault: Fault | None

    def __str__(self) -> str:
        cells: dict[int | None, dict[str, float]] = {}
        kernels: dict[str, dict[str, None]] = {}
        for site, used in self.worst.items():
            row = cells.setdefault(site.layer, {})
            row[site.op] = max(used, row.get(site.op, 0.0))
            kernels.setdefault(site.op, {})[site.kernel] = None
        table = [["layer", *kernels], ["", *map("+".join, kernels.values())]]
        for layer in sorted(cells, key=lambda layer: (layer is None, layer)):
            shares = (_share(cells[layer].get(op)) for op in kernels)
            table.append(["other" if layer is None else str(layer), *shares])
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join(map(str.rjust, row, widths)).rstrip() for row in table]
        title = f"Shadow mode checked {self.calls:,} calls. The worst share of an error budget:"
        verdict = f"First fault: {self.fault}" if self.fault else "No fault was found."
        return "\n".join([title, *lines, verdict])


def _share(used: float | None) -> str:
    if used is None:
        return ""
    return f"{used:.0%}" if used <= 1 else "wrong!" if used == float("inf") else f"{used:.3g}x!"
