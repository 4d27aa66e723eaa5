"""A request's JSON, field by field. What its protocol leaves is refused, unless it is harmless."""

import difflib
from collections.abc import Collection, Mapping
from typing import Any

from ..reference.sampling.sampling_params import integer
from .body import parse, size_of
from .call import Json
from .errors import ApiError

#: Labels, and hints about storage, caching and speed. None can change an answer.
_HARMLESS = {
    "cache_control",
    "cache_prompt",
    "client_metadata",
    "id_slot",
    "keep_alive",
    "metadata",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "request_id",
    "service_tier",
    "store",
    "stream_options.include_obfuscation",
}
#: Each row is one thing, under the names that protocols and other servers give it.
_SYNONYMS = [
    "max_output_tokens max_tokens max_completion_tokens max_new_tokens n_predict num_predict",
    "repetition_penalty repeat_penalty",
    "stop_sequences stop stop_strings",
    "text.format output_config.format response_format format json_schema output_format",
    "structured_outputs grammar guided_json guided_regex guided_choice guided_grammar",
    "reasoning.effort thinking.type reasoning_effort reasoning think thinking enable_thinking",
    "tools functions",
    "tool_choice function_call",
    "input messages prompt content",
    "instructions system",
]
_NEAR = 0.8  # of difflib's ratio
_LONGEST_NAME = 64
_JSON_TYPES = {bool: "true or false", str: "a string", list: "a list", dict: "an object"}


class Fields:
    """Each is taken once, so that what is left over can be refused. Null is absent."""

    def __init__(self, raw: bytes, model: str) -> None:
        self.size = size_of(len(raw))
        self._left = {name: value for name, value in parse(raw).items() if value is not None}
        self._known: set[str] = set()
        check_model(self.take("model", str) if "model" in self else model, model)

    def __contains__(self, name: str) -> bool:
        return name in self._left

    def take(self, name: str, kind: type = object, default: Any = None) -> Any:
        self._known.add(name)
        if name in self._left and not isinstance(self._left[name], kind):
            raise ApiError(400, f"{name} must be {_JSON_TYPES[kind]}", name)
        return self._left.pop(name, default)

    def need(self, name: str, kind: type) -> Any:
        if (value := self.take(name, kind)) is None:
            raise ApiError(400, f"{name} is required", name)
        return value

    def count(self, name: str, least: int, most: int = 2**63 - 1) -> int | None:
        value = self.take(name)
        try:
            return None if value is None else integer(name, value, least, most)
        except ValueError as error:
            raise ApiError(400, str(error), name) from None

    def open(self, *names: str) -> None:
        """The fields of these objects become the request's own, named like `text.format`."""
        for name in names:
            inner = self.take(name, dict, {})
            self._left |= {f"{name}.{k}": value for k, value in inner.items() if value is not None}

    def finish(self, off: Mapping[str, list[Any]], harmless: Collection[str] = ()) -> None:
        """`off` has features that we lack, each with the values that do not ask for it."""
        for name, value in self._left.items():
            if not (name in _HARMLESS or name in harmless or value in off.get(name, ())):
                near = self._nearest(name[:_LONGEST_NAME])
                raise unsupported(name, name, f"did you mean {near}?" if near else "")

    def _nearest(self, name: str) -> str | None:
        same = [one for row in map(str.split, _SYNONYMS) if name in row for one in row]
        alike = difflib.get_close_matches(name, self._known, 1, _NEAR)
        return next((one for one in same + alike if one in self._known), None)


def unsupported(what: str, param: str, advice: str = "") -> ApiError:
    message = f"{what} is not supported" + (advice and f"; {advice}")
    return ApiError(400, message, param, "unsupported_parameter")


def check_model(asked: str, served: str) -> None:
    if asked != served:
        message = f"this server has the model {served!r}, and not {asked!r}"
        raise ApiError(404, message, "model", "model_not_found")


def member(holder: Any, name: str, kind: type, param: str, default: Any = None) -> Any:
    """Of an object somewhere in the field `param`. Without a default, it must be there."""
    if not isinstance(holder, dict):
        raise ApiError(400, f"expected an object with {name!r} in {param}", param)
    if not isinstance(value := default if holder.get(name) is None else holder[name], kind):
        raise ApiError(400, f"{name!r} in {param} must be {_JSON_TYPES[kind]}", param)
    return value


def parts_of(content: Any, param: str) -> list[Json]:
    """Content is a string, or a list of parts that each have a type."""
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    if not isinstance(parts, list):
        raise ApiError(400, f"content in {param} must be a string or a list", param)
    for part in parts:
        member(part, "type", str, param)
    return parts


def text_of(content: Any, param: str) -> str:
    texts = []
    for part in parts_of(content, param):
        if part["type"] not in ("text", "input_text", "output_text", "reasoning_text"):
            what = f"content of the type {part['type']!r:.40}"
            raise unsupported(what, param, "only text parts are")
        texts.append(member(part, "text", str, param))
    return "\n".join(texts)
