"""What each kernel has run on, as recorded conformance runs of its present sources show.

A record is JSON: the format, its version, and `runs`, each with the fields of `Run`.
"""

import functools
import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path

from .kernel import Evidence, Kernel
from .sources import source_hash

_FORMAT, _VERSION = "verikern-evidence", 1


@dataclass(frozen=True)
class Run:
    #: Its id.
    kernel: str
    #: The hash of its sources and limits.
    sources: str
    device: str
    #: What stood in for the hardware, if anything did.
    emulator: str | None
    #: "sample", "regular" or "all".
    cases: str
    passed: int
    failed: int

    @property
    def evidence(self) -> Evidence:
        return "failed" if self.failed else "emulated" if self.emulator else "hardware"


def evidence_of(kernel: Kernel) -> Evidence:
    """One failure outweighs any number of passes."""
    if not isinstance(kernel.evidence, Path):
        return kernel.evidence
    found = {run.evidence for run in _runs_of(kernel)}
    order: tuple[Evidence, ...] = "failed", "hardware", "emulated"
    return next((word for word in order if word in found), "compiled only")


def described_evidence(kernel: Kernel) -> str:
    """With where it comes from."""
    word = evidence_of(kernel)
    if not isinstance(kernel.evidence, Path):
        return f"{word}, as declared"
    places = {run.emulator or run.device for run in _runs_of(kernel) if run.evidence == word}
    return f"{word} on {' and '.join(sorted(places))}" if places else word


def save_runs(path: Path, runs: Iterable[Run]) -> None:
    lines = ",\n".join(json.dumps(asdict(run)) for run in runs)  # one each, for diffs
    head = f'"format": "{_FORMAT}", "version": {_VERSION}'
    path.write_text(f'{{{head}, "runs": [\n{lines}\n]}}\n', encoding="utf-8")


def load_runs(path: Path) -> list[Run]:
    try:
        record = json.loads(path.read_bytes())
        if (record["format"], record["version"]) != (_FORMAT, _VERSION):
            raise ValueError(f"it is version {record['version']} of {record['format']}")
        return [Run(**run) for run in record["runs"]]
    except (ValueError, LookupError, TypeError) as error:
        raise ValueError(f"{path} is not a record that this verikern reads: {error!r}") from None


@functools.cache
def _runs_of(kernel: Kernel) -> list[Run]:
    assert isinstance(kernel.evidence, Path)
    own = [run for run in _runs_in(kernel.evidence) if run.kernel == kernel.id]
    present = source_hash(kernel.sources, kernel.limits) if own else None
    return [run for run in own if run.sources == present]


@functools.cache
def _runs_in(folder: Path) -> list[Run]:
    return [run for path in sorted(folder.glob("*.json")) for run in load_runs(path)]
