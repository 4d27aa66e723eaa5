"""A constraint as Lark, in llguidance's dialect. matcher.py compiles and follows it.

Each function gives an expression, which may stand anywhere in a rule of a larger grammar.
"""

import json
from typing import Any

from llguidance import gbnf_to_lark, regex_to_lark

from ...reference.sampling.structured_outputs import StructuredOutputsParams, schema_text
from ...registry import UnsupportedError

#: Between two pieces of JSON: a space, or a new line and its indentation.
_WHITESPACE = r" |\n[ \t]{0,40}"
_OPTIONS = "x-guidance"


def expression(constraint: StructuredOutputsParams) -> str:
    if constraint.json is not None:
        return json_schema(constraint.json, "structured_outputs.json")
    if constraint.regex is not None:
        return regex(constraint.regex)
    if constraint.choice is not None:
        return f"({' | '.join(map(literal, constraint.choice))})"
    if constraint.grammar is not None:
        return _grammar(constraint.grammar)
    return json_schema({"type": "object"}, "structured_outputs.json_object")


def json_schema(schema: Any, name: str) -> str:
    """One JSON value, with no whitespace around it. Errors call the schema `name`."""
    schema = json.loads(schema_text(name, schema))
    if _OPTIONS in schema:  # among them is one that ignores keywords
        raise UnsupportedError(f"{name}: the keyword {_OPTIONS} is not supported")
    options = {_OPTIONS: {"whitespace_pattern": _WHITESPACE}}
    return f"%json {json.dumps(schema | options, ensure_ascii=False)}"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def regex(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, 'dw')}/"


def _grammar(text: str) -> str:
    try:
        lark = gbnf_to_lark.any_to_lark(text)
    except Exception as error:  # it raises no narrower kind
        raise ValueError(f"structured_outputs.grammar is not valid GBNF: {error}") from None
    return f"%lark {{\n{lark}\n}}"
