"""The report of benchmarks/gpu.sh, as Markdown and as JSON."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from steps import Step

_VERSION = 1
_OUTCOMES = "passed", "failed", "refused", "unavailable"


def write(steps: Sequence[Step], folder: Path, seconds: float, rehearsal: bool) -> None:
    shown = "kind", "name", "status", "seconds", "log", "details"
    rows = [{name: getattr(step, name) for name in shown} for step in steps]
    data = {"version": _VERSION, "rehearsal": rehearsal, "seconds": seconds, "steps": rows}
    (folder / "report.json").write_text(json.dumps(data, indent=1))
    title = "A rehearsal on the CPU, which says nothing of a GPU" if rehearsal else "GPU report"
    lines = [f"# {title}", "", f"{verdict(steps)} It took {seconds:.0f} s."]
    for step in _with_results(steps, "machine"):
        lines += ["", step.details["text"]]
    for section in (_troubles, _conformance, _tests, _benchmarks):
        if own := list(section(steps)):
            lines += ["", f"## {section.__name__[1:].capitalize()}", "", *own]
    (folder / "report.md").write_text("\n".join(lines).rstrip() + "\n")


def verdict(steps: Sequence[Step]) -> str:
    counts = Counter(step.status for step in steps)
    return f"Steps: {', '.join(f'{count} {status}' for status, count in counts.items())}."


def _with_results(steps: Sequence[Step], kind: str) -> list[Step]:
    return [step for step in steps if step.kind == kind and step.details]


def _troubles(steps: Sequence[Step]) -> Iterator[str]:
    for step in (step for step in steps if step.status != "passed"):
        where = "" if step.status == "not started" else f"; see logs/{step.log}"
        yield f"- {step.kind} {step.name}: {step.status}{where}"
        for failure in step.details.get("failures", ()):
            yield f"  - {failure['reason']}: `{failure['command']}`"
        absent = (c for c in step.details.get("matrix", ()) if c["status"] == "unavailable")
        yield from dict.fromkeys(f"  - unavailable: {cell['reason']}" for cell in absent)


def _conformance(steps: Sequence[Step]) -> Iterator[str]:
    shards: dict[str, list[Step]] = defaultdict(list)
    for step in (step for step in steps if step.kind == "conformance"):
        shards[step.name.split()[0]].append(step)
    if shards:
        yield f"| kernel | shards finished | {' | '.join(_OUTCOMES)} | budget used | evidence |"
        yield "|---" * (4 + len(_OUTCOMES)) + "|"
    for kernel, own in shards.items():
        results = [step.details for step in own if step.details]
        cases = sum((Counter(result["cases"]) for result in results), Counter())
        cells = [cell for result in results for cell in result["matrix"]]
        ran = [cell for cell in cells if cell["status"] in ("passed", "failed")]
        used = max((cell["budget_used"] or 0 for cell in ran), default=0)
        counts = " | ".join(str(cases[status]) for status in _OUTCOMES)
        evidence = ran[0]["evidence"] if ran else "none"
        yield f"| {kernel} | {len(results)} of {len(own)} | {counts} | {used:.0%} | {evidence} |"


def _tests(steps: Sequence[Step]) -> Iterator[str]:
    if own := _with_results(steps, "tests"):
        yield "| tests | passed | failed | skipped |\n|---|---|---|---|"
    for step in own:
        yield "| {} | {passed} | {failed} | {skipped} |".format(step.name, **step.details)


def _benchmarks(steps: Sequence[Step]) -> Iterator[str]:
    for step in _with_results(steps, "benchmark"):
        yield f"### {step.name}\n\n```text\n{step.details['text']}\n```\n"
        yield from (f"Warning: {notice}\n" for notice in step.details["notices"])
