"""The grammar of one tool's arguments, in a model's syntax."""

import json
import re
from collections.abc import Callable
from typing import Any

from ....registry import UnsupportedError
from ..grammar import literal
from .arguments import IN_A_WORD, PYTHON_WORDS
from .lark import ANYTHING, Exact, Lark, containing, either
from .schemas import Parameters, Schema, matching, unenforceable
from .syntaxes import Pairs, Syntax

_JSON = Pairs("{", ' "', '": ', "", ",", " }", bare_strings=False)
_QUOTED = Pairs("{", "", ":", "", ",", "}", bare_strings=False)
_KEY = "/[A-Za-z_][A-Za-z0-9_]{0,127}/"  # one that the schema does not name
_WRITABLE_KEY = re.compile(r"[^\s=<>()]([^\n=<>]*[^\s=<>])?")
_TRACKED_KEYS = 64  # the bits of a rule's parameter
_WORDS = {"boolean": ("true", "false"), "null": ("null",)}


class ArgumentRules:
    """Arguments may come in any order, as no template tells its model to keep the schema's."""

    def __init__(self, lark: Lark, syntax: Syntax, parameters: Parameters) -> None:
        self._lark, self._syntax, self._parameters = lark, syntax, parameters
        self._quoted_rules: dict[str, str] = {}

    def arguments(self) -> str:
        syntax, parameters = self._syntax, self._parameters
        if syntax.quote:
            return self._quoted(parameters.schema)
        if not syntax.pairs:
            schema = parameters.schema
            whole = schema.keys() & {"$ref", "allOf", "anyOf", "oneOf"} or unenforceable(schema)
            if whole or schema.get("additionalProperties") is not False:
                return self._json(schema)
            if len(schema.get("properties", ())) > _TRACKED_KEYS:
                return self._json(schema)
            return self._object(schema, _JSON, self._json)
        pairs, branches = syntax.pairs, parameters.branches(parameters.schema)
        if len(branches) > 1 and pairs.bare_strings:
            parameters.lacks("anyOf")
        value = self._bare if pairs.bare_strings else self._plain
        return either([self._object(branch, pairs, value) for branch in branches])

    def _object(self, schema: Schema, pairs: Pairs, value: Callable[[Any], str]) -> str:
        """`value` gives the rule for a value and what follows it, or nothing if there is none."""
        lark, others = self._lark, schema.get("additionalProperties", True)
        for keyword in [*unenforceable(schema), *schema.keys() & {"enum"}]:
            self._parameters.lacks(keyword)
        required = dict.fromkeys(schema.get("required", ()), others)
        properties = required | schema.get("properties", {})
        if impossible := [key for key in required if not value(properties[key])]:
            raise ValueError(f"{self._parameters.name}: no value fits {impossible[0]!r:.80}")
        if len(required) > _TRACKED_KEYS:
            raise UnsupportedError(f"{self._parameters.name}: too many are required")
        after = [Exact(pairs.after_key) if "\n" in pairs.after_key else pairs.after_key]
        items = [
            lark.rule(f"{lark.text(pairs.before_key, *self._key(key, pairs), *after)} {rule}")
            for key, one in properties.items()
            if (rule := value(one))
        ]
        once, repeated = items[:_TRACKED_KEYS], items[_TRACKED_KEYS:]
        if others is not False and (rule := value(others)):
            named = f" & ~{either(list(map(literal, properties)))}" if properties else ""
            key = f"{lark.text(pairs.before_key)} {lark.lexeme(_KEY + named)} {lark.text(*after)}"
            repeated.append(lark.rule(f"{key} {rule}"))
        # A bit of the parameter is set for each key that has been written.
        rest, between = lark.name(), lark.text(pairs.between)
        done = f" %if is_ones([0:{len(required)}])" if required else ""
        later = [
            f"{between} {item} {rest}::set_bit({bit}) %if bit_clear({bit})"
            for bit, item in enumerate(once)
        ]
        later += [f"{between} {item} {rest}::_" for item in repeated]
        first = [f"{item} {rest}::{1 << bit:#x}" for bit, item in enumerate(once)]
        first += [f"{item} {rest}::0x0" for item in repeated]
        if first:
            lark.define(f"{rest}::_", " | ".join([f'""{done}', *later]))
        body = either(first) + "?" * (not required) if first else ""
        return lark.rule(f"{lark.text(pairs.open)} {body} {lark.text(pairs.close)}")

    def _key(self, key: str, pairs: Pairs) -> list[str]:
        if pairs is _JSON:
            return [Exact(literal(key)[1:-1])]
        if pairs is _QUOTED:
            quote = "" if key and all(map(IN_A_WORD.match, key)) else self._syntax.quote
            return [quote, Exact(key), quote]
        if not _WRITABLE_KEY.fullmatch(key):
            raise UnsupportedError(
                f"{self._parameters.name}: this model's syntax cannot write the name {key!r:.80}"
            )
        return [Exact(key)]

    def _json(self, schema: Any) -> str:
        if schema is False:
            return ""
        return self._lark.rule(self._parameters.json({} if schema is True else schema))

    def _plain(self, schema: Any) -> str:
        """JSON, where true, false and null may be spelled as in Python."""
        if not (branches := self._parameters.branches(schema)):
            return ""
        words = {word for one in branches if len(one) == 1 for word in _WORDS.get(one["type"], ())}
        python = [literal(word) for word, meant in PYTHON_WORDS.items() if meant in words]
        return either([self._json(schema), *python])

    def _bare(self, schema: Any) -> str:
        assert self._syntax.pairs
        end, branches = self._syntax.pairs.after_value, self._parameters.branches(schema)
        strings = [one for one in branches if one["type"] == "string"]
        if {"type": "string"} in strings:  # which covers the text of any other value
            return self._string({}, end)
        choices = [self._string(one, end) for one in strings]
        if others := [one for one in branches if one["type"] != "string"]:
            choices.append(f"{self._plain({'anyOf': others})} {self._lark.text(end)}")
        return either(choices) if choices else ""

    def _quoted(self, schema: Any) -> str:
        lark, known = self._lark, json.dumps(schema)
        if not (branches := self._parameters.branches(schema)):
            return ""
        if known not in self._quoted_rules:
            name = self._quoted_rules[known] = lark.name()  # a schema may refer to itself
            lark.define(name, either(list(map(self._quoted_branch, branches))))
        return self._quoted_rules[known]

    def _quoted_branch(self, schema: Schema) -> str:
        quote = self._syntax.quote
        match schema["type"]:
            case "string":
                return f"{self._lark.tag(quote)} {self._string(schema, quote)}"
            case "object":
                return self._object(schema, _QUOTED, self._quoted)
            case "array":
                return self._quoted_array(schema)
        return self._json(schema)

    def _quoted_array(self, schema: Schema) -> str:
        for keyword in [*unenforceable(schema), *schema.keys() & {"enum"}]:
            self._parameters.lacks(keyword)
        firsts, later = schema.get("prefixItems", []), schema.get("items", True)
        if isinstance(later, list):  # as older drafts have it
            firsts, later = later, schema.get("additionalItems", True)
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        item = self._quoted(later)
        firsts = [*map(self._quoted, firsts)] or [item] * bool(item)
        left = None if most is None else most - len(firsts)
        rule = ""
        if item and (left is None or left > 0):
            rule = f'("," {item}){{{max(least - len(firsts), 0)},{left or ""}}}'
        for at, one in reversed(list(enumerate(firsts[:most]))):
            rule = self._lark.rule(f"""{'"," ' * bool(at)}{one} {rule}""") + "?" * (at >= least)
        return f'"[" {rule} "]"'

    def _string(self, schema: Schema, end: str) -> str:
        """One without escapes, and its end."""
        lark, conditions = self._lark, []
        if "format" in schema:
            self._parameters.lacks("format")
        if "enum" in schema:
            conditions.append(either(list(map(literal, schema["enum"]))))
        if "pattern" in schema:
            conditions.append(matching(schema["pattern"]))
        if schema.keys() & {"minLength", "maxLength"}:
            least, most = schema.get("minLength", 0), schema.get("maxLength", "")
            conditions.append(f"/(?s:.{{{least},{most}}})/")
        if lark.token(end) is not None:
            return f"{lark.lexeme(' & '.join(conditions or [ANYTHING]))} {lark.tag(end)}"
        if not conditions:
            return lark.lazy(f"{ANYTHING} {literal(end.lstrip())}")
        conditions.append(f"~{containing([end.lstrip()])}")
        return lark.lexeme(f"({' & '.join(conditions)}) {literal(end)}")
