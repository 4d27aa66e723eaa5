"""Which kernels and cases a run has. The kernels of an op share each case's oracle."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Literal

from ..ops import catalog
from ..registry import Kernel, Spec
from ..registry.kernel import show
from .buffers import GUARD_BYTES
from .record import Case
from .records import RECORDS
from .runner import InvalidCase, Question, Result, ask, why_not_here
from .variations import at_limits, shrunk

#: A sample of the regular cases, those, or those and the long tail.
Extent = Literal["sample", "regular", "all"]
NOTHING_RAN = "No case ran: none matches, or no matching kernel can run it."

_SAMPLED = 8  # cases of each op in each dtype and format


def matching(patterns: Sequence[str]) -> list[Kernel]:
    """A pattern matches a kernel's id, op, backend or name."""
    return [
        k
        for k in catalog.kernels()
        if any(fnmatchcase(name, p) for p in patterns for name in (k.id, k.op, k.backend, k.name))
    ]


def by_op(kernels: Sequence[Kernel]) -> list[list[Kernel]]:
    return [[k for k in kernels if k.op == op] for op in dict.fromkeys(k.op for k in kernels)]


def format_of(spec: Spec) -> str:
    """The call's format of weights or of KV cache or, without one, its dtype."""
    name = getattr(spec, "quantization", None) or getattr(spec, "format", "auto")
    return show(getattr(spec, "dtype", "float32")) if name == "auto" else str(name)


def run(
    kernels: Sequence[Kernel],
    extent: Extent = "regular",
    only: str = "*",
    guard_bytes: int = GUARD_BYTES,
) -> list[Result]:
    """For kernels of one op. `only` is a pattern, or the id of any case, listed or not."""
    op, results = kernels[0].op, []
    cases = _cases(op, extent, only)
    for case in cases:
        question = Question(op, case)
        results += [ask(kernel, question, guard_bytes) for kernel in kernels]
    for kernel in kernels if only == "*" else ():
        for case in () if why_not_here(kernel) else dict.fromkeys(at_limits(kernel)):
            with contextlib.suppress(InvalidCase):  # such as a top_k above the number of experts
                if case not in cases:
                    results.append(ask(kernel, Question(op, case), guard_bytes))
    return results


def shrunk_failures(
    results: Iterable[Result], only: str = "*", guard_bytes: int = GUARD_BYTES
) -> Iterator[Result]:
    """Each kernel's first failure, shrunk unless it was asked for."""
    first: dict[str, Result] = {}
    for result in results:
        if result.status == "failed":
            first.setdefault(result.kernel.id, result)
    for failure in first.values():
        yield failure if failure.case.id == only else shrunk(failure, guard_bytes)


def _cases(op: str, extent: Extent, only: str) -> list[Case]:
    record = RECORDS[op]
    if "=" in only and not set(only) & set("*?["):
        return [record.parse(only)]
    cases = [*record.cases(), *(record.slow_cases() if extent == "all" else ())]
    if only != "*" or extent != "sample":
        return [case for case in cases if fnmatchcase(case.id, only)]
    groups: dict[object, list[Case]] = defaultdict(list)
    for case in cases:
        spec = record.spec(case)
        kind = (getattr(spec, name, None) for name in ("dtype", "weights"))
        groups[format_of(spec), *kind].append(case)
    return [case for group in groups.values() for case in _spread(group)]


def _spread(cases: list[Case]) -> list[Case]:
    """The first, the last, and some at even steps between."""
    if len(cases) <= _SAMPLED:
        return cases
    return [cases[i * (len(cases) - 1) // (_SAMPLED - 1)] for i in range(_SAMPLED)]
