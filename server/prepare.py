"""Turns a call into the engine's requests. It tokenizes, so it runs beside the event loop."""

import inspect
from dataclasses import replace
from typing import Any

from ..engine.core import Engine
from ..engine.prompts import EncodedPrompt, PromptEncoder
from ..engine.request import Request
from .errors import ApiError
from .fields import Call

#: Each sequence has its own copy of its prompt and of the lists, so this bounds a call's memory.
MAX_COPIED_TOKENS = 1 << 22

_TEMPLATE_ARGUMENTS = {"add_generation_prompt", "continue_final_message", "documents"}


def prepare(engine: Engine, call: Call, arrival_time: float) -> list[Request]:
    prompts, copied = [], 0
    per_token = 1 + (call.params.prompt_logprobs or 0)  # each choice of a reply repeats them
    for given in call.prompts:
        prompts.append(prompt := _encode(engine.prompts, call, given))
        _check_room(call, len(prompt.token_ids), engine.prompts.max_model_len)
        copied += call.params.n * (len(prompt.token_ids) * per_token + call.list_entries)
        if copied > MAX_COPIED_TOKENS:
            raise ValueError(
                "the request is too large: its prompts' tokens, their logprobs and its lists' "
                f"entries, counted for each of its sequences, must be at most {MAX_COPIED_TOKENS:,}"
            )
    requests = [engine.request(prompt, call.params) for prompt in prompts]
    for request in requests:
        request.metrics.arrival_time = arrival_time
    return requests


def _encode(encoder: PromptEncoder, call: Call, given: str | list[Any]) -> EncodedPrompt:
    if isinstance(given, str):
        return encoder.prompt(given)
    if not call.chat:
        prompt = encoder.prompt({"prompt_token_ids": given})
        echo = encoder.tokenizer.decode(prompt.token_ids * call.echo, skip_special_tokens=False)
        return replace(prompt, text=echo)
    # transformers takes its own arguments among the variables, and one of them is a template.
    reserved = inspect.signature(encoder.tokenizer.require().apply_chat_template).parameters
    if refused := sorted(call.template_variables.keys() & reserved.keys() - _TEMPLATE_ARGUMENTS):
        raise ApiError(
            400, f"chat_template_kwargs may not set {refused[0]}", "chat_template_kwargs"
        )
    return encoder.chat(given, call.template_variables)


def _check_room(call: Call, length: int, max_model_len: int) -> None:
    counts = {call.max_tokens_name: call.max_tokens, "min_tokens": call.params.min_tokens}
    for name, count in counts.items():
        if count and length + count > max_model_len:
            message = (
                f"the prompt's {length:,} tokens and {name}={count:,} must fit in "
                f"max_model_len={max_model_len:,} tokens"
            )
            raise ApiError(400, message, name, "context_length_exceeded")
