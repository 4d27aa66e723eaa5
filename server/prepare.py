"""Turns a call into the engine's requests, once it is known what they can cost."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from ..engine.runtime.engine import Engine
from ..engine.runtime.request import Request
from ..engine.text.prompts import EncodedPrompt, PromptEncoder
from ..reference.sampling.sampling_params import SamplingParams
from .call import Call, Chat, Prompt
from .clients import MAX_SIZE, Ticket
from .errors import ApiError

T = TypeVar("T")

_LOGPROB_SIZE = 16  # one takes about as much memory as this many tokens
_OPEN_ENDED_AT_ONCE = 16  # a client's requests with logprobs and no max_tokens
_SIZE_AT_ONCE = 1 << 14  # between looks at whether the client is still there


async def prepare(engine: Engine, call: Call, cache_scope: bytes, ticket: Ticket) -> list[Request]:
    encoder, params = engine.prompts, call.params
    prompts: list[EncodedPrompt] = []
    size = 0
    for group in _groups(call.prompts, len):
        for prompt, own in await ticket.read(
            call.size, _each, partial(_read, encoder, call), group
        ):
            prompts.append(prompt)
            size += own
        _check_size(size)
    params, output = _bounded_output(call, prompts, size, encoder.max_model_len)
    _check_size(size + output)
    # Most chats end long before they fill the room that they leave open, and tokens are small.
    open_ended = call.max_tokens is None and params.logprobs is None
    ticket.hold(call.sequences, call.size + size + (0 if open_ended else output))
    requests: list[Request] = []
    make = partial(engine.request, params=params, cache_scope=cache_scope)
    for some in _groups(prompts, partial(_size_at_the_start, params)):
        if params.structured_outputs or (some[0].form and some[0].form.tools):
            requests += await ticket.compile(_each, make, some)
        else:
            requests += await ticket.read(size, _each, make, some)
    return requests


def encoded(prompt: Prompt, encoder: PromptEncoder) -> EncodedPrompt:
    try:
        if isinstance(prompt, Chat):
            return encoder.chat(
                prompt.messages,
                prompt.variables,
                tools=prompt.tools or None,
                tool_choice=prompt.tool_choice,
                parallel_tool_calls=prompt.parallel_tool_calls,
                reasoning_effort=prompt.reasoning_effort,
            )
        return encoder.prompt(prompt if isinstance(prompt, str) else {"prompt_token_ids": prompt})
    except ValueError as error:
        if str(error).startswith("the prompt is too long"):  # agents then shorten their history
            raise ApiError(400, str(error), code="context_length_exceeded") from None
        raise


def _read(encoder: PromptEncoder, call: Call, given: Prompt) -> tuple[EncodedPrompt, int]:
    """The prompt, with its size."""
    prompt = encoded(given, encoder)
    _check_room(call, len(prompt.token_ids), encoder.max_model_len)
    echoed = sum(map(len, map(encoder.tokenizer.token_bytes, prompt.token_ids * call.echo)))
    return prompt, _size_at_the_start(call.params, prompt) + call.params.n * echoed


def token_size(logprobs: int | None) -> int:
    return 1 if logprobs is None else 1 + _LOGPROB_SIZE * (1 + logprobs)


def _size_at_the_start(params: SamplingParams, prompt: EncodedPrompt) -> int:
    """Each sequence has its own copy of the prompt and the lists, or repeats them in the reply."""
    lists = params.logit_bias, params.allowed_token_ids, params.stop_token_ids
    constraint = params.structured_outputs.as_data() if params.structured_outputs else {}
    strings = *(params.bad_words or ()), *(params.stop or ()), *map(str, constraint.values())
    entries = sum(len(one or ()) for one in (*lists, *strings))
    return params.n * (len(prompt.token_ids) * token_size(params.prompt_logprobs) + entries)


def _bounded_output(
    call: Call, prompts: list[EncodedPrompt], size: int, max_model_len: int
) -> tuple[SamplingParams, int]:
    """With the greatest size of the output. A length that is only a ceiling is cut."""
    params = call.params
    for_a_token = params.n * token_size(params.logprobs)
    if call.max_tokens is None:
        room = (MAX_SIZE - size) // (1 if params.logprobs is None else _OPEN_ENDED_AT_ONCE)
        most = max(room // (for_a_token * len(prompts)), params.min_tokens, 1)
        if most < (params.max_tokens or max_model_len):
            params = replace(params, max_tokens=most)
    longest = params.max_tokens or max_model_len
    tokens = sum(min(longest, max_model_len - len(prompt.token_ids)) for prompt in prompts)
    return params, tokens * for_a_token


def _check_size(size: int) -> None:
    if size > MAX_SIZE:
        raise ApiError(
            400,
            f"the request is too large: its size must be at most {MAX_SIZE:,}, where each "
            "sequence counts 1 for a token, an echoed byte or a list's entry, and for a logprob "
            f"{_LOGPROB_SIZE}; ask for fewer prompts or logprobs, or a smaller n or max_tokens",
        )


def _check_room(call: Call, length: int, max_model_len: int) -> None:
    counts = {call.max_tokens_name: call.max_tokens, "min_tokens": call.params.min_tokens}
    for name, count in counts.items():
        if count and length + count > max_model_len:
            message = (
                f"the prompt's {length:,} tokens and {name}={count:,} must fit in "
                f"max_model_len={max_model_len:,} tokens"
            )
            raise ApiError(400, message, name, "context_length_exceeded")


def _groups(items: Sequence[T], size_of: Callable[[T], int]) -> Iterator[list[T]]:
    group, size = [], 0
    for item in items:
        group.append(item)
        if (size := size + size_of(item)) >= _SIZE_AT_ONCE:
            yield group
            group, size = [], 0
    if group:
        yield group


def _each(work: Callable[[Any], T], items: list[Any]) -> list[T]:
    return list(map(work, items))
