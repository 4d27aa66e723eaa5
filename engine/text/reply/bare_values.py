"""In a syntax whose strings have no quotes, only the schema tells "1" from 1."""

import json
import re
from collections.abc import Callable, Mapping
from functools import cache, partial

from llguidance import LLMatcher

from ..matcher import over_bytes
from .arguments import PYTHON_WORDS
from .schemas import Parameters


class BareValues:
    """Whatever can fail or take long is done before the reply, as steps are shared."""

    def __init__(self, parameters: Mapping[str, Parameters]) -> None:
        self._kinds = {name: _kinds(one) for name, one in parameters.items()}
        kinds = (kind for by_key in self._kinds.values() for kind in by_key.values())
        #: For each value that need not be a string, Lark for what else it can be.
        self.others = list(dict.fromkeys(kind for kind in kinds if isinstance(kind, str)))
        self._matcher = cache(lambda lark: over_bytes(f"start: {lark}"))

    def compile(self) -> None:
        """Call it once `others` are known to be safe to compile."""
        for lark in self.others:
            self._matcher(lark)

    def typing(self, tool: str, key: str) -> bool | Callable[[str], str]:
        """See `arguments.Typing`."""
        kinds = self._kinds[tool]
        kind = kinds.get(key, kinds[None])
        return partial(_read, self._matcher(kind)) if isinstance(kind, str) else kind


def _kinds(parameters: Parameters) -> dict[str | None, bool | str]:
    """By key, with None for any other: whether it is a string, or Lark if it only may be."""
    objects = parameters.branches(parameters.schema)
    kinds: dict[str | None, bool | str] = {}
    for key in {None: None} | {key: None for one in objects for key in one.get("properties", ())}:
        schemas = (
            one.get("properties", {}).get(key, one.get("additionalProperties", True))
            for one in objects
        )
        distinct = {id(schema): schema for schema in schemas}.values()
        branches = [branch for schema in distinct for branch in parameters.branches(schema)]
        others = [branch for branch in branches if branch["type"] != "string"]
        mixed = 0 < len(others) < len(branches)
        kinds[key] = parameters.json({"anyOf": others}) if mixed else not others
    return kinds


def _read(others: LLMatcher, text: str) -> str:
    """Text that could be a string or something else is that other thing."""
    as_json = PYTHON_WORDS.get(text.strip(), text.strip())
    if re.match(r"[-0-9[{]|(true|false|null)$", as_json):
        matcher = others.deep_copy()
        if matcher.consume_tokens(list(as_json.encode())) and matcher.is_accepting():
            return as_json
    return json.dumps(text, ensure_ascii=False)
