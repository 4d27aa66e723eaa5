"""Reads a request's JSON. `SamplingParams` checks the values, and this adds a server's limits."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from ..engine.text.generation import Generation
from ..reference.sampling.sampling_params import SamplingParams, integer
from .body import parse, size_of
from .errors import ApiError

MAX_N = 128
MAX_SEQUENCES = 1024
MAX_LOGPROBS = 20
MAX_STRINGS = 128
MAX_STRING_LENGTH = 256
MAX_TOKEN_IDS = 16384

_STRING_LISTS = "stop", "bad_words"
_ID_LISTS = "logit_bias", "allowed_token_ids", "stop_token_ids"
_SAMPLING = {f.name for f in fields(SamplingParams)} - {"logprobs", "prompt_logprobs", "detokenize"}
#: Each narrows the scope of the prefix cache.
_CACHE_LABELS = "user", "safety_identifier", "cache_salt"
#: transformers' renderer takes these beside the template's variables.
_NOT_VARIABLES = {"chat_template", "tools", "return_assistant_tokens_mask"}
#: Labels and hints, which cannot change an answer.
_IGNORED = {
    "metadata",
    "service_tier",
    "parallel_tool_calls",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
}
#: Features that we lack, each with the values that do not ask for it.
_LACKING: dict[str, list[Any]] = {
    "tools": [[]],
    "tool_choice": ["none", "auto"],
    "functions": [[]],
    "function_call": ["none", "auto"],
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
    "store": [False],
    "suffix": [""],
    "best_of": [1],
    "use_beam_search": [False],
    "stream_options.include_obfuscation": [False],
    "stream_options.continuous_usage_stats": [False],
}
_ROLES = "system", "developer", "user", "assistant"
_JSON_TYPES = {bool: "true or false", str: "a string", list: "a list", dict: "an object"}


@dataclass(frozen=True, kw_only=True)
class Call:
    """What one HTTP request asks for."""

    chat: bool
    #: Of the body.
    size: int
    cache_labels: list[str]
    #: Each is text or token ids; in a chat, the one list of messages.
    prompts: list[Any]
    params: SamplingParams
    #: As the client gave it: 0 only scores the prompt, and None leaves it to the default.
    max_tokens: int | None
    stream: bool
    include_usage: bool
    return_token_ids: bool
    #: vLLM's field of this name, which is reported apart from the echo's logprobs.
    prompt_logprobs: int | None
    max_tokens_name: str = "max_tokens"
    echo: bool = False
    template_variables: Mapping[str, Any] = field(default_factory=dict)

    @property
    def sequences(self) -> int:
        return len(self.prompts) * self.params.n


class _Body:
    """Each field is taken once, so that what is left over can be refused. Null is absent."""

    def __init__(self, raw: bytes, model: str, generation: Generation) -> None:
        self._size, self._generation = size_of(len(raw)), generation
        self.left = {name: value for name, value in parse(raw).items() if value is not None}
        options = self.take("stream_options", dict, {})
        self.left |= {f"stream_options.{k}": v for k, v in options.items() if v is not None}
        check_model(self.take("model", str, model), model)

    def take(self, name: str, kind: type, default: Any) -> Any:
        if not isinstance(value := self.left.pop(name, default), kind):
            raise ApiError(400, f"{name} must be {_JSON_TYPES[kind]}", name)
        return value

    def count(self, name: str, most: int) -> int | None:
        return integer(name, self.left.pop(name), 0, most) if name in self.left else None

    def call(self, sampling: dict[str, Any], **own: Any) -> Call:
        """Takes the fields that both routes have. `sampling` overrides the client's."""
        given = {name: self.left.pop(name) for name in _SAMPLING & self.left.keys()}
        prompt_logprobs = self.count("prompt_logprobs", MAX_LOGPROBS)
        tops = [n for n in (prompt_logprobs, sampling.get("prompt_logprobs")) if n is not None]
        chosen = given | sampling | {"prompt_logprobs": max(tops, default=None)}
        call = Call(
            size=self._size,
            cache_labels=[self.take(name, str, "") for name in _CACHE_LABELS],
            params=_params(
                chosen, self._generation, **({"max_tokens": None} if own["chat"] else {})
            ),
            max_tokens=given.get("max_tokens"),
            stream=self.take("stream", bool, False),
            include_usage=self.take("stream_options.include_usage", bool, False),
            return_token_ids=self.take("return_token_ids", bool, False),
            prompt_logprobs=prompt_logprobs,
            **own,
        )
        for name, value in self.left.items():
            if name not in _IGNORED and value not in _LACKING.get(name, ()):
                raise ApiError(400, f"{name} is not supported", name, "unsupported_parameter")
        if call.stream and prompt_logprobs is not None:
            raise ApiError(400, "prompt_logprobs cannot be streamed", "prompt_logprobs")
        if call.sequences > MAX_SEQUENCES:
            raise ApiError(400, f"the prompts times n must be at most {MAX_SEQUENCES}", "prompt")
        return call


def check_model(asked: str, served: str) -> None:
    if asked != served:
        message = f"this server has the model {served!r}, and not {asked!r}"
        raise ApiError(404, message, "model", "model_not_found")


def completion_call(raw: bytes, model: str, generation: Generation) -> Call:
    body = _Body(raw, model, generation)
    prompt = body.left.pop("prompt", None)
    several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    prompts = prompt if several else [prompt]
    if not all(isinstance(one, str | list) for one in prompts):
        message = "prompt must be a string, a list of token ids, or a list of either"
        raise ApiError(400, message, "prompt")
    echo, top = body.take("echo", bool, False), body.count("logprobs", MAX_LOGPROBS)
    sampling = {"logprobs": top, "prompt_logprobs": top if echo else None}
    if echo and "max_tokens" in body.left and integer("max_tokens", body.left["max_tokens"], 0) < 1:
        sampling["max_tokens"] = 1  # the engine always draws a token, which the reply leaves out
    return body.call(sampling, chat=False, prompts=prompts, echo=echo)


def chat_call(raw: bytes, model: str, generation: Generation) -> Call:
    body = _Body(raw, model, generation)
    messages = list(map(_message, body.take("messages", list, None)))
    wanted, top = body.take("logprobs", bool, False), body.count("top_logprobs", MAX_LOGPROBS)
    if top and not wanted:
        raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
    limit = "max_completion_tokens" if "max_completion_tokens" in body.left else "max_tokens"
    if limit in body.left:
        body.left["max_tokens"] = integer(limit, body.left.pop(limit), 1)
    continues = body.take("continue_final_message", bool, False)
    variables = {
        "continue_final_message": continues,
        "add_generation_prompt": body.take("add_generation_prompt", bool, not continues),
        **body.take("chat_template_kwargs", dict, {}),
    }
    if refused := sorted(variables.keys() & _NOT_VARIABLES):
        raise ApiError(
            400, f"chat_template_kwargs may not set {refused[0]}", "chat_template_kwargs"
        )
    sampling = {"logprobs": top or 0 if wanted else None}
    return body.call(
        sampling, chat=True, prompts=[messages], template_variables=variables, max_tokens_name=limit
    )


def _message(message: Any) -> dict[str, Any]:
    role = message.get("role") if isinstance(message, dict) else None
    if not isinstance(role, str) or role not in _ROLES:
        raise ApiError(400, f"each message needs a role among {', '.join(_ROLES)}", "messages")
    if message.get("tool_calls") or message.get("function_call"):
        raise ApiError(400, "tool calls are not supported", "messages", "unsupported_parameter")
    # A client that sends our answer back adds these fields, empty, and templates test for them.
    return {name: value for name, value in message.items() if value not in (None, [])}


def _params(given: dict[str, Any], generation: Generation, **fallbacks: Any) -> SamplingParams:
    integer("n", given.get("n", 1), 1, MAX_N)
    for names, most in ((_STRING_LISTS, MAX_STRINGS), (_ID_LISTS, MAX_TOKEN_IDS)):
        for name in names:
            if isinstance(given.get(name), list | dict) and len(given[name]) > most:
                raise ApiError(400, f"{name} must have at most {most} items", name)
    if isinstance(biases := given.get("logit_bias"), dict):  # JSON's keys are strings
        given["logit_bias"] = {
            int(key) if re.fullmatch("-?[0-9]{1,18}", key) else key: bias
            for key, bias in biases.items()
        }
    params = generation.params(given, **fallbacks)
    for name in _STRING_LISTS:
        if max(map(len, getattr(params, name)), default=0) > MAX_STRING_LENGTH:
            message = f"each string in {name} must have at most {MAX_STRING_LENGTH} characters"
            raise ApiError(400, message, name)
    return params
