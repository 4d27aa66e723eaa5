"""Cases made from a record's: at the edges of a kernel's limits, and smaller ones that fail."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import MISSING, fields, replace
from itertools import combinations
from typing import Any

from ...ops.definitions import REFERENCE
from ...reference.formats.latent_layout import Layout
from ...registry import Kernel, accepts, nearest_allowed, warn_once
from ..records import RECORDS
from .buffers import GUARD_BYTES
from .record import Case, Record
from .runner import InvalidCase, Question, Result, ask

#: A size beyond this is tried only where the kernel refuses it, which allocates nothing.
_LARGEST_EDGE = 1 << 16
_SHRINKING_TRIES = 100
#: A kernel's limits may make a case this many times larger.
_MOST_GROWTH = 16


def at_limits(kernel: Kernel) -> Iterator[Case]:
    """For each of its limits on a size, cases on both sides that are within its other limits."""
    record = RECORDS[kernel.op]
    if not any(limit.edges for limit in kernel.limits):
        return

    def broken(case: Case) -> list[Any]:
        spec = record.spec(case)
        return [each for each in kernel.limits if not each.allows(getattr(spec, each.attribute))]

    with contextlib.suppress(AttributeError, TypeError):  # selection reports such a limit
        base = min(record.cases(), key=lambda case: (len(broken(case)), _is_slight(case)))
        for limit in broken(base):
            if limit.edges:
                base = _resized(record, base, limit.attribute, limit.edges[0]) or base
        for limit in kernel.limits:
            for size in limit.edges:
                if size <= _LARGEST_EDGE or not limit.allows(size):
                    yield from filter(None, [_resized(record, base, limit.attribute, size)])


def within_limits(kernel: Kernel, case: Case) -> Case | None:
    """The case, with the nearest sizes that the kernel takes; None if it still refuses it."""
    record, fitted, growth = RECORDS[kernel.op], case, 1.0
    for name in dict.fromkeys(limit.attribute for limit in kernel.limits if limit.edges):
        if type(size := getattr(record.spec(fitted), name, None)) is int:
            allowed = nearest_allowed(kernel, name, size)
            fitted = _resized(record, fitted, name, allowed) or fitted
            growth *= allowed / size
    if not accepts(kernel, record.spec(fitted)):
        return None
    if growth > _MOST_GROWTH:
        warn_once(f"{kernel.id} is untried at some real sizes: its limits make them too large")
        return None
    return fitted


def untried(kernel: Kernel, results: Iterable[Result]) -> Iterator[str]:
    """The sizes just within its limits at which it did not run, but for those too large to try."""
    ran = (r.case for r in results if r.kernel is kernel and r.status in ("passed", "failed"))
    specs = [RECORDS[kernel.op].spec(case) for case in ran]
    for limit in kernel.limits:
        seen = [getattr(spec, limit.attribute, None) for spec in specs]
        for size in limit.edges:
            if size <= _LARGEST_EDGE and limit.allows(size) and size not in seen:
                yield f"{limit.attribute}={size}"


def shrunk(failure: Result, guard_bytes: int = GUARD_BYTES) -> Result:
    """A failure of the same kernel, on as simple a case as a greedy search finds."""
    kernel, tried = failure.kernel, {failure.case}
    reference = REFERENCE[kernel.op]
    while len(tried) < _SHRINKING_TRIES:
        for case in (case for case in _simpler(failure.case) if case not in tried):
            tried.add(case)
            with contextlib.suppress(InvalidCase):
                question = Question(kernel.op, case)
                result = ask(kernel, question, guard_bytes)
                # The reference shows that the smaller case is still a fair one.
                if result.status == "failed" and ask(reference, question).status == "passed":
                    failure = result
                    break
        else:
            break
    return failure


def _is_slight(case: Case) -> bool:
    """Whether it has fewer than two of something."""
    values = (getattr(case, field.name) for field in fields(case))
    return any(
        v == () or (type(v) is int and v < 2) or (type(v) is tuple and 0 in v) for v in values
    )


def _resized(record: Record[Any], case: Case, attribute: str, size: int) -> Case | None:
    """A case and a spec may call a size by different names, so this tries each of the case's.

    Then it tries each pair, since one size may bound another, as the experts do top_k.
    """
    paths = [path for path, _ in _sizes(case)]
    candidates: list[Case] = [
        case,
        *(_with(case, path, size) for path in paths),
        *(_with(_with(case, a, size), b, size) for a, b in combinations(paths, 2)),
    ]
    for changed in candidates:
        with contextlib.suppress(ValueError):
            if getattr(record.spec(changed), attribute) == size:
                return changed
    return None


def _simpler(case: Case) -> Iterator[Case]:
    for field in fields(case):
        if field.default is not MISSING and type(field.default) is not int:
            yield replace(case, **{field.name: field.default})
    # Tuples have an entry for each sequence, and change together.
    if tuples := {name: value for name, value in vars(case).items() if type(value) is tuple}:
        count: int = min(map(len, tuples.values()))
        changes: list[dict[str, Any]] = [
            *({name: t[i : i + 1] for name, t in tuples.items()} for i in range(count)),
            {name: tuple(-(-n // 2) for n in t) for name, t in tuples.items()},
        ]
        yield from (replace(case, **change) for change in changes)
    for smaller in (lambda n: 1, lambda n: n // 2, lambda n: n // 2 | 1, lambda n: n - 1):
        yield from (_with(case, path, smaller(size)) for path, size in _sizes(case) if size > 1)


def _sizes(item: Any) -> Iterator[tuple[tuple[str, ...], int]]:
    for field in fields(item):
        value = getattr(item, field.name)
        if type(value) is int:
            yield (field.name,), value
        elif isinstance(value, Layout):
            yield from (((field.name, *path), size) for path, size in _sizes(value))


def _with(item: Any, path: tuple[str, ...], size: int) -> Any:
    name, *rest = path
    return replace(item, **{name: _with(getattr(item, name), tuple(rest), size) if rest else size})
