"""What a tool's schema allows, one type at a time."""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from llguidance import LLMatcher

from ....registry import UnsupportedError
from ..grammar import json_schema, regex
from ..tools import Tool

Schema = dict[str, Any]

_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    type(None): "null",
    list: "array",
    dict: "object",
}
#: Keywords that hold schemas: by name, and alone or in a list.
_MAPS = "properties", "$defs", "definitions"
_NESTED = "items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "allOf"
#: No mask can follow these in general.
_UNENFORCEABLE = {
    *("uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems"),
    *("propertyNames", "minProperties", "maxProperties", "unevaluatedProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas", "not", "if", "then", "else"),
    *("contentEncoding", "contentMediaType", "contentSchema", "patternProperties"),
}
_BOUNDS = "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"
#: Schemas made from other languages' types have bounds beyond this, which llguidance refuses.
_LARGEST_BOUND = 9e18
#: The keywords that narrow each type, apart from those.
_KEYWORDS = {
    "string": {"pattern", "minLength", "maxLength", "format"},
    "array": {"items", "prefixItems", "additionalItems", "minItems", "maxItems"},
    "object": {"properties", "required", "additionalProperties"},
    **dict.fromkeys(("integer", "number"), frozenset({*_BOUNDS, "multipleOf"})),
}
_NARROWING = _UNENFORCEABLE.union(*_KEYWORDS.values(), {"type", "enum", "const", "$ref", "anyOf"})
_FORMATS = {"date-time", "date", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"}
_REFERENCE = re.compile(r'"\$ref": ("#(?:/(?:[^"\\]|\\.)*)?")')
_ONLY_AT_THE_ROOT = "$defs", "definitions", "$id"
_LONGEST_PATTERN = 2000
_STEPS_FOR_A_CHARACTER = 40  # references can multiply a schema's alternatives without end


class Parameters:
    """A tool's schema. Unless the tool is strict, what cannot be enforced is left out of it."""

    def __init__(self, tool: Tool) -> None:
        self.tool, self.name = tool, f"the parameters of tool {tool.name!r}"
        root = tool.parameters if tool.strict else _enforceable(tool.parameters)
        self._root: Schema = root
        self._steps = _STEPS_FOR_A_CHARACTER * len(json.dumps(root))
        # The schema would take arguments that it does not name, but the tool would hardly.
        closed = "properties" in root and not root.keys() & {"anyOf", "oneOf", "allOf", "$ref"}
        closed &= set(root.get("required", ())) <= set(root.get("properties", ()))
        default = {"additionalProperties": False} if closed else {}
        self.schema: Schema = default | root | {"type": "object"}

    def json(self, schema: Schema) -> str:
        """Lark for a part of the schema, as JSON."""
        references: list[str] = []
        numbers: dict[str, int] = {}

        def moved(found: re.Match[str]) -> str:
            if numbers.setdefault(found[1], len(references)) == len(references):
                references.append(json.loads(found[1]))
            return f'"$ref": "#/$defs/{numbers[found[1]]}"'

        def standalone(part: Any) -> Any:
            if isinstance(part, dict):
                part = {key: one for key, one in part.items() if key not in _ONLY_AT_THE_ROOT}
            return json.loads(_REFERENCE.sub(moved, json.dumps(part)))

        whole = standalone(schema)
        # The list grows as it is read.
        parts = {str(at): standalone(self._at(one)) for at, one in enumerate(references)}
        return json_schema(whole | {"$defs": parts} if parts else whole, self.name)

    def lacks(self, keyword: str) -> None:
        """Called for a keyword that this model's syntax cannot be held to."""
        if self.tool.strict:
            raise UnsupportedError(
                f"{self.name}: the keyword {keyword} is not supported there for a strict tool, "
                "in this model's syntax of calls"
            )

    def branches(self, schema: Any) -> list[Schema]:
        """Schemas that together allow the same. Each has one type, and no choice but an enum."""
        found: list[Schema] = []
        waiting = [schema]
        while waiting:
            self._steps -= 1
            if self._steps < 0:
                raise UnsupportedError(f"{self.name}: a value has too many alternatives")
            if (one := waiting.pop()) is False:
                continue
            rest = {} if one is True else dict(one)
            if "$ref" in rest:
                waiting.append(self._joined(self._at(rest.pop("$ref")), rest))
            elif parts := rest.pop("allOf", None):
                waiting.append(self._joined(parts[0], rest | {"allOf": parts[1:]}))
            elif choices := rest.pop("anyOf", None) or rest.pop("oneOf", None):
                waiting += [self._joined(choice, rest) for choice in reversed(choices)]
            else:
                found += _typed(rest)
        return found

    def _at(self, reference: str) -> Any:
        found: Any = self._root
        document, *steps = unquote(reference).split("/")
        with contextlib.suppress(LookupError, TypeError, ValueError):
            for step in steps:
                key = step.replace("~1", "/").replace("~0", "~")
                found = found[int(key) if isinstance(found, list) else key]
            if document == "#":
                return found
        raise ValueError(f"{self.name}: $ref {reference!r:.80} is not a path within the schema")

    def _joined(self, first: Any, second: Schema) -> Any:
        if isinstance(first, bool):
            return first and second
        joined = first | second
        if first.get("allOf"):
            joined["allOf"] = [*first["allOf"], *second.get("allOf", ())]
        for keyword in _NARROWING & first.keys() & second.keys():
            if keyword == "required":
                joined[keyword] = [*first[keyword], *second[keyword]]
            elif keyword == "properties":
                ours, theirs = first[keyword], second[keyword]
                both = {key: {"allOf": [ours[key], theirs[key]]} for key in ours.keys() & theirs}
                joined[keyword] = ours | theirs | both
            elif keyword == "type" and isinstance(first[keyword], str):
                kinds = {first[keyword], *_listed(second[keyword])}
                if kinds != {"integer", "number"} and first[keyword] not in second[keyword]:
                    return False
                joined[keyword] = "integer" if kinds == {"integer", "number"} else first[keyword]
            elif first[keyword] != second[keyword]:
                self.lacks(keyword)
        return joined


def unenforceable(schema: Schema) -> list[str]:
    return sorted(schema.keys() & _UNENFORCEABLE)


def matching(pattern: str) -> str:
    """Lark for strings that a schema's pattern accepts. Without anchors it may match anywhere."""
    outside = re.sub(r"\\.|\[(?:\\.|[^]\\])*\]?", "", pattern)
    before, after = ("" if anchor in outside else "(?s:.*)" for anchor in "^$")
    return regex(f"{before}(?:{pattern}){after}")


def _compiles(pattern: str) -> bool:
    """Lookaround, for one, does not."""
    short = len(pattern) <= _LONGEST_PATTERN
    return short and not LLMatcher.validate_grammar(f"start: {matching(pattern)}")


def _typed(schema: Schema) -> Iterator[Schema]:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    kinds = _listed(schema.get("type") or list(_TYPES.values()))
    for kind in kinds:
        keywords = _UNENFORCEABLE.union(_KEYWORDS.get(kind, ()))
        branch = {key: one for key, one in schema.items() if key in keywords} | {"type": kind}
        alike = (kind, "integer") if kind == "number" else (kind,)
        if values is None:
            yield branch
        elif own := [value for value in values if _TYPES[type(value)] in alike]:
            yield branch | {"enum": own}


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _enforceable(schema: Any) -> Any:
    if isinstance(schema, list):
        return list(map(_enforceable, schema))
    if not isinstance(schema, dict):
        return schema
    kept = {key: value for key, value in schema.items() if key not in _UNENFORCEABLE}
    if isinstance(kept.get("required"), bool):  # as the third draft had it
        del kept["required"]
    if "oneOf" in kept:
        kept.setdefault("anyOf", kept.pop("oneOf"))
    if isinstance(patterns := schema.get("patternProperties"), dict):
        others = kept.get("additionalProperties", True)
        kept["additionalProperties"] = {"anyOf": [*patterns.values(), others]}
    if str(kept.get("format")) not in _FORMATS:
        kept.pop("format", None)
    for bound in _BOUNDS:
        if isinstance(kept.get(bound), int | float) and abs(kept[bound]) > _LARGEST_BOUND:
            del kept[bound]
    if "pattern" in kept and not _compiles(str(kept["pattern"])):
        del kept["pattern"]
    for key, value in kept.items():
        if key in _NESTED:
            kept[key] = _enforceable(value)
        elif key in _MAPS and isinstance(value, dict):
            kept[key] = {name: _enforceable(one) for name, one in value.items()}
    return kept
