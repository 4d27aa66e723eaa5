"""A run's results by op, kernel and format: as a table, as plain data and as JUnit XML."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, get_args
from xml.etree.ElementTree import Element, ElementTree, SubElement, indent

from ...registry import Evidence, Kernel
from ...registry.evidence import evidence_of
from ..records import RECORDS
from .runner import Result, Status, emulated
from .sampled import format_of

_VERSION = 1
_PRECEDENCE: tuple[Status, ...] = ("failed", "passed", "refused", "unavailable")


@dataclass(frozen=True)
class Cell:
    kernel: Kernel
    format: str
    results: list[Result]
    emulator: str | None

    @property
    def telling(self) -> Result:
        """The first result of the kind that gives the cell its status."""
        return min(self.results, key=lambda result: _PRECEDENCE.index(result.status))

    @property
    def status(self) -> Status:
        return self.telling.status

    @property
    def ran(self) -> bool:
        return self.status in ("passed", "failed")

    @property
    def used(self) -> float:
        return max(result.used for result in self.results)

    @property
    def evidence(self) -> Evidence:
        """This run's own or, where nothing ran, that of the recorded runs."""
        if not self.ran:
            return evidence_of(self.kernel)
        return "emulated" if self.emulator or emulated(self.kernel) else "hardware"

    def __str__(self) -> str:
        if self.status == "passed":
            return f"passed {self.used:.0%}"
        failed = sum(result.status == "failed" for result in self.results)
        return f"FAILED {failed}/{len(self.results)}" if failed else self.status


class Matrix:
    """`failures` has one for each kernel that failed, and `broken` each broken plug-in's error."""

    def __init__(
        self,
        results: Iterable[Result],
        failures: Sequence[Result],
        broken: Mapping[str, str],
        emulator: str | None = None,
    ) -> None:
        cells: dict[tuple[str, str], Cell] = {}
        for result in results:
            kernel, format = result.kernel, format_of(RECORDS[result.kernel.op].spec(result.case))
            empty = Cell(kernel, format, [], emulator)
            cells.setdefault((kernel.id, format), empty).results.append(result)
        self.cells, self.failures, self.broken = list(cells.values()), failures, broken
        self.counts = Counter(result.status for cell in self.cells for result in cell.results)

    def ran_on_hardware(self, backend: str) -> bool:
        """`backend` may also be the name of a variant, such as avx512_bf16."""
        own = [c for c in self.cells if backend in (c.kernel.backend, c.kernel.name)]
        return any(cell.ran and cell.evidence == "hardware" for cell in own)

    def as_text(self) -> str:
        """A kernel that cannot run here has a line below the table, and no column."""
        here = [cell for cell in self.cells if cell.status != "unavailable"]
        evidence = {c.kernel.name: c.evidence for c in sorted(here, key=lambda cell: cell.ran)}
        names = list(dict.fromkeys(cell.kernel.name for cell in here))
        rows: dict[tuple[str, str], dict[str, str]] = {}
        for cell in here:
            rows.setdefault((cell.kernel.op, cell.format), {})[cell.kernel.name] = str(cell)
        table = [["op", "format", *names], ["", "", *(f"({evidence[name]})" for name in names)]]
        table += [[*key, *(row.get(name, "-") for name in names)] for key, row in rows.items()]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
        absent = dict.fromkeys(
            f"{cell.kernel.name} (evidence: {cell.evidence}): unavailable: {cell.telling.reason}"
            for cell in self.cells
            if cell.status == "unavailable"
        )
        broken = (f"{name}: unavailable: {why}" for name, why in self.broken.items())
        tally = ", ".join(f"{self.counts[status]} {status}" for status in get_args(Status))
        summary = f"Cases: {tally}. A percentage is the most of its error budget that a row used."
        parts = lines if here else [], [*absent, *broken], map(str, self.failures), [summary]
        return "\n\n".join(filter(None, map("\n".join, parts)))

    def as_data(self) -> dict[str, Any]:
        return {
            "version": _VERSION,
            "cases": {status: self.counts[status] for status in get_args(Status)},
            "matrix": list(map(_cell_data, self.cells)),
            "failures": [
                {"kernel": f.kernel.id, "case": f.case.id, "reason": f.reason, "command": f.command}
                for f in self.failures
            ],
            "broken_plugins": dict(self.broken),
        }

    def as_junit(self, unmet: Iterable[str]) -> ElementTree:
        """A test for each cell, and a failed one for each backend that was required in vain."""
        root = Element("testsuites")
        suite = SubElement(root, "testsuite", name="verikern conform")
        shrunk = {failure.kernel.id: failure for failure in self.failures}
        for cell in self.cells:
            test = SubElement(suite, "testcase", classname=cell.kernel.id, name=cell.format)
            if cell.status == "failed":
                failure = SubElement(test, "failure", message=cell.telling.reason)
                failure.text = f"{cell.telling}\nshrunk: {shrunk[cell.kernel.id].command}"
            elif not cell.ran:
                SubElement(test, "skipped", message=f"{cell.status}: {cell.telling.reason}")
        for name, why in self.broken.items():
            test = SubElement(suite, "testcase", classname="plug-in", name=name)
            SubElement(test, "skipped", message=f"unavailable: {why}")
        for backend in unmet:
            test = SubElement(suite, "testcase", classname="required", name=backend)
            SubElement(test, "failure", message="it did not run on hardware")
        for total, tag in {
            "tests": "testcase",
            "failures": "failure",
            "skipped": "skipped",
        }.items():
            suite.set(total, str(len(list(suite.iter(tag)))))
        indent(root)
        return ElementTree(root)


def _cell_data(cell: Cell) -> dict[str, Any]:
    return {
        "op": cell.kernel.op,
        "backend": cell.kernel.backend,
        "kernel": cell.kernel.name,
        "format": cell.format,
        "status": cell.status,
        "reason": cell.telling.reason or None,
        "evidence": cell.evidence,
        "budget_used": cell.used if cell.ran and math.isfinite(cell.used) else None,
        "cases": Counter(result.status for result in cell.results),
    }
