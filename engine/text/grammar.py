"""A constraint as Lark, in llguidance's dialect. matcher.py compiles and follows it.

Each function gives an expression, which may stand anywhere in a rule of a larger grammar.
"""

import json
import re
from typing import Any

from llguidance import regex_to_lark

from ...reference.sampling.structured_outputs import StructuredOutputsParams, schema_text
from ...registry import UnsupportedError
from . import gbnf

#: Between two pieces of JSON: a space, or a new line and its indentation.
_WHITESPACE = r" |\n[ \t]{0,40}"
_OPTIONS = "x-guidance"
#: In a user's Lark: what we look for, after what may hold its look-alikes.
_LARK_PIECE = re.compile(
    r"""(?://|\#).* | "(?:\\.|[^"\\\n])*"? | /(?:\\.|[^/\\])*/? | <[^<>\s]*>?
    | (?P<schema>%json\s*) | \b(?P<option>temperature|stop)\s*=""",
    re.VERBOSE,
)


def expression(constraint: StructuredOutputsParams) -> str:
    if constraint.json is not None:
        return json_schema(constraint.json, "structured_outputs.json")
    if constraint.regex is not None:
        return regex(constraint.regex)
    if constraint.choice is not None:
        # As one terminal: the cost of a rule grows with the square of its alternatives.
        return _nested(f"start: CHOICE\nCHOICE: {' | '.join(map(literal, constraint.choice))}")
    if constraint.grammar is not None:
        return _grammar(constraint.grammar.removeprefix("\ufeff"), "structured_outputs.grammar")
    return json_schema({"type": "object"}, "structured_outputs.json_object")


def json_schema(schema: Any, name: str) -> str:
    """One JSON value, with no whitespace around it. Errors call the schema `name`."""
    schema = json.loads(schema_text(name, schema))
    if _OPTIONS in schema:  # among them is one that ignores keywords
        raise UnsupportedError(f"{name}: the keyword {_OPTIONS} is not supported")
    options = {_OPTIONS: {"whitespace_pattern": _WHITESPACE}}
    return f"%json {json.dumps(schema | options, ensure_ascii=False)}"


def literal(text: str) -> str:
    return json.dumps(text)


def regex(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, 'dw')}/" if pattern else literal("")


def _grammar(text: str, name: str) -> str:
    if not gbnf.is_gbnf(text):
        return _nested(_under_our_rules(text, name))
    try:
        return _nested(gbnf.to_lark(text))
    except (ValueError, OverflowError) as error:
        raise ValueError(f"{name} is not valid GBNF: {error}") from None


def _under_our_rules(lark: str, name: str) -> str:
    """Treats its schemas as any others, and refuses the options that a mask cannot carry out."""
    parts: list[str] = []
    at = 0
    while piece := _LARK_PIECE.search(lark, at):
        if piece["option"]:
            raise UnsupportedError(f"{name}: the option {piece['option']} is not supported")
        if piece["schema"]:
            try:
                schema, end = json.JSONDecoder().raw_decode(lark, piece.end())
            except (ValueError, RecursionError) as error:
                raise ValueError(f"{name}: %json must be followed by JSON: {error}") from None
            parts += lark[at : piece.start()], json_schema(schema, f"{name}: %json")
        else:
            parts.append(lark[at : (end := piece.end())])
        at = end
    return "".join(parts) + lark[at:]


def _nested(lark: str) -> str:
    return f"%lark {{\n{lark}\n}}"
