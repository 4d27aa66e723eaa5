"""The form that a request may ask its reply to have, under vLLM's names."""

import json
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

MAX_CHARACTERS = 1 << 20


@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """Exactly one constraint. docs/structured-output.md describes each.

    A schema is kept as its JSON text, and choices as a tuple. The engine checks their meaning.
    """

    json: str | Mapping[str, Any] | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None

    def __post_init__(self) -> None:
        if self.json_object is False:
            object.__setattr__(self, "json_object", None)
        if len(given := self.as_data()) != 1:
            raise ValueError(
                f"structured_outputs needs exactly one of {', '.join(_KINDS)}, "
                f"not {' and '.join(given) or 'none'}"
            )
        [(kind, value)] = given.items()
        object.__setattr__(self, kind, _CHECKS[kind](f"structured_outputs.{kind}", value))

    def as_data(self) -> dict[str, Any]:
        """The field that is set."""
        return {kind: value for kind in _KINDS if (value := getattr(self, kind)) is not None}


_KINDS = [field.name for field in fields(StructuredOutputsParams)]


def constraint(name: str, value: Any) -> StructuredOutputsParams:
    """`value` may also be a dict of the fields."""
    if isinstance(value, StructuredOutputsParams):
        return value
    if not isinstance(value, Mapping):
        raise ValueError(f"{name} must be StructuredOutputsParams, not {type(value).__name__}")
    for key in value:
        if key not in _KINDS:
            raise ValueError(f"{name} takes one of {', '.join(_KINDS)}, not {reprlib.repr(key)}")
    return StructuredOutputsParams(**value)


def schema_text(name: str, value: Any) -> str:
    """A JSON schema, given as a dict or as text, as compact text. Keys keep their order."""
    try:
        schema = json.loads(value.removeprefix("\ufeff")) if isinstance(value, str) else value
        text = json.dumps(schema, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"{name} must be a JSON schema, as a dict or as text: {error}") from None
    if not isinstance(schema, dict):
        raise ValueError(f"{name} must be a JSON schema, not {reprlib.repr(schema)}")
    return _text(name, text)


def _text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{name} must be a string, not {type(value).__name__}")
    if len(value) > MAX_CHARACTERS:
        raise ValueError(f"{name} must have at most {MAX_CHARACTERS:,} characters")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{name} is not valid Unicode at character {error.start}") from None
    return value


def _true(name: str, value: Any) -> bool:
    if value is not True:
        raise ValueError(f"{name} must be True or False, not {reprlib.repr(value)}")
    return True


def _choices(name: str, value: Any) -> tuple[str, ...]:
    if not (isinstance(value, list | tuple) and value and all(isinstance(s, str) for s in value)):
        raise ValueError(f"{name} must be a list of one or more strings, not {reprlib.repr(value)}")
    _text(name, "|".join(value))
    return tuple(value)


_CHECKS = {
    "json": schema_text,
    "json_object": _true,
    "regex": _text,
    "choice": _choices,
    "grammar": _text,
}
