"""Which kernels and cases a run has. The kernels of an op share each case's oracle."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Literal

from ...ops import catalog
from ...registry import Kernel, warn_once
from ..records import RECORDS
from .buffers import GUARD_BYTES
from .record import Case
from .runner import InvalidCase, Question, Result, ask, why_not_here
from .sampled import sampled
from .small_cases import SELF_CHECK, small_calls
from .stretched import stretched
from .variations import at_limits, shrunk, untried

#: A sample of the regular cases and of those at real sizes, the regular ones, or every case.
Extent = Literal["sample", "regular", "all"]


def matching(patterns: Sequence[str]) -> list[Kernel]:
    """A pattern matches a kernel's id, op, backend or name."""
    return [
        k
        for k in catalog.kernels()
        if any(fnmatchcase(name, p) for p in patterns for name in (k.id, k.op, k.backend, k.name))
    ]


def by_op(kernels: Sequence[Kernel], only: str = "*") -> list[list[Kernel]]:
    """If `only` is an id, without the ops that have no such case."""
    groups = {op: [k for k in kernels if k.op == op] for op in dict.fromkeys(k.op for k in kernels)}
    objections = ""
    for op in list(groups) if _is_id(only) else ():
        try:
            RECORDS[op].parse(only)
        except ValueError as error:
            objections += f"\n  {op}: {error.__cause__}"
            del groups[op]
    if objections and not groups:
        raise ValueError(f"{only!r} is not the id of a case of any chosen op:{objections}")
    return list(groups.values())


def run(
    kernels: Sequence[Kernel],
    extent: Extent = "regular",
    only: str = "*",
    guard_bytes: int = GUARD_BYTES,
    shard: tuple[int, int] = (1, 1),
) -> list[Result]:
    """For kernels of one op. `only` is a pattern, or the id of any case, listed or not.

    Shard (i, n) is the i-th of n runs of cases; the first also has those at the kernels' limits.
    Runs and not every n-th case, since neighbours often share a kernel that must be compiled.
    """
    op, results, (place, count) = kernels[0].op, [], shard
    cases = _cases(op, extent, only)
    first, end = (-(-len(cases) * i // count) for i in (place - 1, place))
    for case in cases[first:end]:
        question = Question(op, case)
        results += [ask(kernel, question, guard_bytes) for kernel in kernels]
    for kernel in (k for k in kernels if only == "*" and place == 1 and not why_not_here(k)):
        for case in dict.fromkeys(at_limits(kernel)):
            with contextlib.suppress(InvalidCase):  # such as a top_k above the number of experts
                if case not in cases:
                    results.append(ask(kernel, Question(op, case), guard_bytes))
        for size in untried(kernel, results) if count == 1 else ():
            warn_once(f"{kernel.id} is untried at its limit: no case that it takes has {size}")
    if only == "*" and extent != "regular":
        results += at_real_sizes(kernels, extent == "all", guard_bytes, shard)
    if only in ("*", SELF_CHECK):
        for call in small_calls(op)[place - 1 :: count]:
            question = Question(op, call.case, call.inputs, ("--case", SELF_CHECK))
            results += [ask(kernel, question, guard_bytes) for kernel in kernels]
    return results


def at_real_sizes(
    kernels: Sequence[Kernel],
    every_format: bool = False,
    guard_bytes: int = GUARD_BYTES,
    shard: tuple[int, int] = (1, 1),
) -> Iterator[Result]:
    """For kernels of one op. A shard has every n-th of these cases, which are the slow ones."""
    takers: dict[Case, list[Kernel]] = defaultdict(list)
    for kernel in (k for k in kernels if not why_not_here(k)):
        for _, case in stretched(kernel, every_format):
            takers[case].append(kernel)
    place, count = shard
    for case in list(takers)[count - place :: count]:  # the first shard has the limits' cases
        with contextlib.suppress(InvalidCase):  # a limit may leave fewer experts than top_k
            question = Question(kernels[0].op, case)
            yield from (ask(kernel, question, guard_bytes) for kernel in takers[case])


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


def _is_id(only: str) -> bool:
    return "=" in only and not set(only) & set("*?[")


def _cases(op: str, extent: Extent, only: str) -> list[Case]:
    record = RECORDS[op]
    if _is_id(only):
        return [record.parse(only)]
    if only == "*" and extent == "sample":
        return sampled(record)
    cases = [*record.essential_cases(), *record.cases()]
    cases += record.slow_cases() if extent == "all" else ()
    return [case for case in cases if fnmatchcase(case.id, only)]
