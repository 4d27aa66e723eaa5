"""The sampling fields of every protocol. `SamplingParams` checks them, and this adds limits."""

import re
from dataclasses import fields as dataclass_fields
from typing import Any

from ..engine.text.generation import Generation
from ..reference.sampling.sampling_params import SamplingParams
from .call import Json
from .errors import ApiError
from .fields import Fields, member, unsupported

MAX_STRINGS = 128
MAX_STRING_LENGTH = 256
MAX_TOKEN_IDS = 16384

_STRING_LISTS = "stop", "bad_words"
_ID_LISTS = "logit_bias", "allowed_token_ids", "stop_token_ids"
#: The protocols name or lack these each in its own way.
_THEIRS = {"n", "max_tokens", "stop", "logprobs", "prompt_logprobs", "detokenize"}
_COMMON = [field.name for field in dataclass_fields(SamplingParams) if field.name not in _THEIRS]


def params(
    fields: Fields, generation: Generation, own: Json, *, open_ended: bool = True
) -> SamplingParams:
    """Takes the common fields. `own` has what the protocol has read itself."""
    given = {name: value for name in _COMMON if (value := fields.take(name)) is not None}
    own = {name: value for name, value in own.items() if value is not None}
    if "structured_outputs" in given.keys() & own:
        message = "give either structured_outputs or a JSON format, and not both"
        raise ApiError(400, message, "structured_outputs")
    given |= own
    for names, most in ((_STRING_LISTS, MAX_STRINGS), (_ID_LISTS, MAX_TOKEN_IDS)):
        for name in names:
            if isinstance(given.get(name), list | dict) and len(given[name]) > most:
                raise ApiError(400, f"{name} must have at most {most} items", name)
    if isinstance(biases := given.get("logit_bias"), dict):  # JSON's keys are strings
        given["logit_bias"] = {
            int(key) if re.fullmatch("-?[0-9]{1,18}", key) else key: bias
            for key, bias in biases.items()
        }
    try:
        chosen = generation.params(given, **({"max_tokens": None} if open_ended else {}))
    except ValueError as error:
        named = (word for word in re.findall(r"\w+", str(error)) if word in given)
        raise ApiError(400, str(error), next(named, None)) from None
    for name in _STRING_LISTS:
        if max(map(len, getattr(chosen, name)), default=0) > MAX_STRING_LENGTH:
            message = f"each string in {name} must have at most {MAX_STRING_LENGTH} characters"
            raise ApiError(400, message, name)
    return chosen


def constraint(format: Any, param: str) -> Json | None:
    """A JSON format, as `structured_outputs`. Chat completions have the schema a level deeper."""
    kind = "text" if format is None else member(format, "type", str, param)
    if kind not in ("text", "json_object", "json_schema"):
        raise unsupported(f"{param} of the type {kind!r:.40}", param, "use json_schema")
    if kind == "json_schema":
        return {"json": member(format.get("json_schema", format), "schema", dict, param)}
    for name, value in (format or {}).items():
        if name not in ("type", "name", "description", "strict") and value not in (None, {}):
            what = f"{name!r:.40} in a {param} of the type {kind}"
            raise unsupported(what, param, "a schema needs the type json_schema")
    return {"json_object": True} if kind == "json_object" else None


def cache_labels(fields: Fields, user: str = "") -> list[str]:
    """Each narrows the scope of the prefix cache. A protocol may have its own place for `user`."""
    others = [fields.take(name, str, "") for name in ("safety_identifier", "cache_salt")]
    return [user or fields.take("user", str, ""), *others]
