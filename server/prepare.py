"""Turns a call into the engine's requests, once it is known what they can cost."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from ..engine.runtime.engine import Engine
from ..engine.runtime.request import Request
from ..engine.text.prompts import EncodedPrompt, PromptEncoder
from ..reference.sampling.sampling_params import SamplingParams
from .clients import MAX_SIZE, Ticket
from .errors import ApiError
from .fields import Call

T = TypeVar("T")

_LOGPROB_SIZE = 16  # one takes about as much memory as this many tokens
_SIZE_AT_ONCE = 1 << 14  # between looks at whether the client is still there


async def prepare(engine: Engine, call: Call, cache_scope: bytes, ticket: Ticket) -> list[Request]:
    encoder, params = engine.prompts, call.params
    prompts: list[EncodedPrompt] = []
    size = 0
    for group in _groups(call.prompts, len):
        for prompt in await ticket.read(call.size, _each, partial(_encode, encoder, call), group):
            prompts.append(prompt)
            _check_room(call, len(prompt.token_ids), encoder.max_model_len)
            size += _size_at_the_start(params, prompt)
        _check_size(size)
    params = _with_bounded_output(call, prompts, size, encoder.max_model_len)
    ticket.hold(call.sequences, call.size + size)
    requests: list[Request] = []
    make = partial(engine.request, params=params, cache_scope=cache_scope)
    for group in _groups(prompts, partial(_size_at_the_start, params)):
        requests += await ticket.read(size, _each, make, group)
    return requests


def size_of(requests: Sequence[Request]) -> int:
    """As far as they have got."""
    drawn = sum(len(seq.row.output) for request in requests for seq in request.completions)
    at_the_start = sum(_size_at_the_start(one.params, one.prompt) for one in requests)
    return at_the_start + drawn * token_size(requests[0].params.logprobs)


def _encode(encoder: PromptEncoder, call: Call, given: str | list[Any]) -> EncodedPrompt:
    if call.chat:
        return encoder.chat(given, call.template_variables)  # type: ignore[arg-type]
    return encoder.prompt(given if isinstance(given, str) else {"prompt_token_ids": given})


def token_size(logprobs: int | None) -> int:
    return 1 if logprobs is None else 1 + _LOGPROB_SIZE * (1 + logprobs)


def _size_at_the_start(params: SamplingParams, prompt: EncodedPrompt) -> int:
    """Each sequence has its own copy of the prompt and the lists, or repeats them in the reply."""
    lists = params.logit_bias, params.allowed_token_ids, params.stop_token_ids
    strings = *(params.bad_words or ()), *(params.stop or ())
    entries = sum(len(one or ()) for one in (*lists, *strings))
    return params.n * (len(prompt.token_ids) * token_size(params.prompt_logprobs) + entries)


def _with_bounded_output(
    call: Call, prompts: list[EncodedPrompt], size: int, max_model_len: int
) -> SamplingParams:
    """A length that the client did not choose is cut to fit."""
    params = call.params
    for_a_token = params.n * token_size(params.logprobs)
    if call.max_tokens is None:
        most = max((MAX_SIZE - size) // (for_a_token * len(prompts)), params.min_tokens, 1)
        if most < (params.max_tokens or max_model_len):
            params = replace(params, max_tokens=most)
    longest = params.max_tokens or max_model_len
    tokens = sum(min(longest, max_model_len - len(prompt.token_ids)) for prompt in prompts)
    _check_size(size + tokens * for_a_token)
    return params


def _check_size(size: int) -> None:
    if size > MAX_SIZE:
        raise ApiError(
            400,
            "the request is too large: over all of its sequences, the tokens of prompt and output, "
            f"the lists' entries and {_LOGPROB_SIZE} for each logprob must be at most "
            f"{MAX_SIZE:,}; ask for fewer prompts or logprobs, or a smaller n or max_tokens",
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
