"""The cases of a default run: a few in each format, and enough to take every option."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import MISSING, fields, is_dataclass
from itertools import chain
from typing import Any

from ...registry import Spec
from ...registry.kernel import show
from .record import Case, Record

_SPREAD = 8  # cases of each op in each dtype and format


def format_of(spec: Spec) -> str:
    """The call's format of weights or of KV cache or, without one, its dtype."""
    name = getattr(spec, "quantization", None) or getattr(spec, "format", "auto")
    return show(getattr(spec, "dtype", "float32")) if name == "auto" else str(name)


def is_quantized(spec: Spec) -> bool:
    return bool(getattr(spec, "quantization", None)) or getattr(spec, "format", "auto") != "auto"


def sampled(record: Record[Any]) -> list[Case]:
    groups: dict[object, list[Case]] = defaultdict(list)
    for case in record.cases():
        spec = record.spec(case)
        kind = (getattr(spec, name, None) for name in ("dtype", "weights"))
        groups[format_of(spec), bool(getattr(spec, "grouping", None)), *kind].append(case)
    chosen = (_completed(record, _spread(group), group) for group in groups.values())
    return [*record.essential_cases(), *chain(*chosen)]


def _spread(cases: list[Case]) -> list[Case]:
    """The first, the last, some at even steps between, and one without work if there is any."""
    if len(cases) <= _SPREAD:
        return cases
    chosen = [cases[i * (len(cases) - 1) // (_SPREAD - 1)] for i in range(_SPREAD)]
    empty = [case for case in cases if not _has_work(case)]
    return chosen + empty[:1] if all(map(_has_work, chosen)) else chosen


def _completed(record: Record[Any], chosen: list[Case], cases: list[Case]) -> list[Case]:
    """With more of `cases`, until each option, and each chosen spec, is in one that has work."""
    specs = {record.spec(case) for case in chosen}
    offers = {
        case: {*_options(case), *specs & {record.spec(case)}} for case in cases if _has_work(case)
    }
    lacking = set().union(*offers.values()).difference(*(offers.get(c, ()) for c in chosen))
    while lacking:
        best = max(offers, key=lambda case: len(offers[case] & lacking))
        chosen, lacking = [*chosen, best], lacking - offers[best]
    return chosen


def _options(item: Any) -> Iterator[tuple[object, ...]]:
    """Its fields that choose a path and not a size: flags, names, and whether one is None."""
    for name, value in vars(item).items():
        yield name, value if isinstance(value, bool | str) else value is None
        if is_dataclass(value):
            yield from ((name, *option) for option in _options(value))


def _has_work(case: Case) -> bool:
    sizes = (getattr(case, field.name) for field in fields(case) if field.default is MISSING)
    return not any((type(v) is int and not v) or (type(v) is tuple and not any(v)) for v in sizes)
