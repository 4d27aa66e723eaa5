"""A case as text, and back: its fields in order, less those that have their default."""

import re
from collections import deque
from collections.abc import Iterator
from dataclasses import MISSING, fields, is_dataclass, replace
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, get_args, get_origin, get_type_hints

import torch

from ...reference.formats.kv_formats import KvFormat, kv_format
from ...reference.formats.weight_codes import ALL_CODES
from ...reference.formats.weight_formats import WeightFormat
from ...registry.kernel import show

T = TypeVar("T")
_Settings = deque[tuple[str, str]]
_WEIGHT_FORMAT = re.compile(
    rf"({'|'.join(ALL_CODES)})(?:-g(\d+))?(?:-s(\d+))?(-zp)?(-order)?-(\w+)"
)


def case_id(case: object) -> str:
    return ",".join(_settings(case))


def parse_case(kind: type[T], text: str) -> T:
    settings = deque(
        (name, value) for name, _, value in (s.partition("=") for s in text.split(","))
    )
    try:
        case: T = kind(**_read_fields(kind, settings))
        if settings:
            raise ValueError(f"{settings[0][0]!r} is unknown or out of order")
    except ValueError as error:
        raise ValueError(f"{text!r} is not the id of a case: {error}") from error
    return case


def _settings(item: Any) -> Iterator[str]:
    for field in fields(item):
        value = getattr(item, field.name)
        if is_dataclass(value) and not isinstance(value, WeightFormat):
            yield from _settings(value)
        elif value != field.default:
            parts = value if isinstance(value, tuple) else (value,)
            yield f"{field.name}={'+'.join(map(_shown, parts))}"


def _shown(value: object) -> str:
    if isinstance(value, WeightFormat):
        return f"{value.name}-{show(value.scale_dtype)}"
    return show(value)


def _read_fields(kind: Any, settings: _Settings) -> dict[str, Any]:
    found, hints = {}, get_type_hints(kind)
    for field in fields(kind):
        hint = hints[field.name]
        if isinstance(hint, UnionType):
            (hint,) = set(get_args(hint)) - {NoneType}
        if hint is KvFormat:
            found[field.name] = _read_kv_format(settings)
        elif isinstance(hint, type) and is_dataclass(hint) and hint is not WeightFormat:
            if field.default is MISSING or (settings and settings[0][0] == fields(hint)[0].name):
                found[field.name] = hint(**_read_fields(hint, settings))
        elif settings and settings[0][0] == field.name:
            found[field.name] = _value(hint, settings.popleft()[1])
        elif field.default is MISSING:
            raise ValueError(f"{field.name} is missing or out of order")
    return found


def _read_kv_format(settings: _Settings) -> Any:
    """Its name says which codecs follow."""
    named = kv_format(settings.popleft()[1] if settings else None)
    key, value = (
        c and replace(c, **_read_fields(type(c), settings)) for c in (named.key, named.value)
    )
    if named.fragile_layers and settings and settings[0][0] == "fragile_layers":
        settings.popleft()
    return replace(named, key=key, value=value)


def _value(hint: Any, text: str) -> Any:
    if hint in (int, float, str):
        return hint(text)
    if get_origin(hint) is tuple:
        return tuple(_value(get_args(hint)[0], part) for part in text.split("+") if part)
    if isinstance(hint, UnionType):
        return None if text == show(None) else _value(get_args(hint)[0], text)
    if hint is WeightFormat:
        if match := _WEIGHT_FORMAT.fullmatch(text):
            code, group, subgroup, zeros, order, scales = match.groups()
            return WeightFormat(
                ALL_CODES[code],
                int(group or 0),
                _value(torch.dtype, scales),
                bool(zeros),
                int(subgroup or 0),
                bool(order),
            )
    elif hint is torch.dtype:
        if isinstance(dtype := vars(torch).get(text), torch.dtype):
            return dtype
    else:
        for choice in get_args(hint) if get_origin(hint) is Literal else (False, True):
            if show(choice) == text:
                return choice
    raise ValueError(f"{text!r} is not a value that it can have")
