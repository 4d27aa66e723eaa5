"""OpenAI's /v1/chat/completions."""

from collections import Counter
from functools import cached_property
from typing import Any

from ...engine.runtime.request import Completion
from ...engine.text.generation import Generation
from ..call import Call, Chat, Json
from ..errors import ApiError
from ..fields import Fields, unsupported
from ..job import NOTHING, Progress
from . import choices, logprobs
from .parts import Part, parts_between

_ROLES = "system", "developer", "user", "assistant", "tool"
#: transformers' renderer takes these beside the template's variables.
_NOT_VARIABLES = {"chat_template", "tools", "return_assistant_tokens_mask"}


def read(fields: Fields, generation: Generation) -> Call:
    chat = conversation(fields)
    wanted = fields.take("logprobs", bool, False)
    top = fields.count("top_logprobs", 0, choices.MAX_LOGPROBS)
    if top and not wanted:
        raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
    limits = {name: fields.count(name, 1) for name in ("max_tokens", "max_completion_tokens")}
    name = "max_completion_tokens" if limits["max_completion_tokens"] else "max_tokens"
    top = top or 0 if wanted else None
    return choices.call(
        fields, generation, [chat], top, limits[name], open_ended=True, max_tokens_name=name
    )


def conversation(fields: Fields) -> Chat:
    continues = fields.take("continue_final_message", bool, False)
    opens = fields.take("add_generation_prompt", bool, not continues)
    return Chat(
        messages=list(map(_message, fields.need("messages", list))),
        variables=variables(fields, continues=continues, opens=opens),
        tools=fields.take("tools", list, []),
        tool_choice=fields.take("tool_choice"),
        parallel_tool_calls=fields.take("parallel_tool_calls", bool, True),
        reasoning_effort=fields.take("reasoning_effort", str),
    )


def variables(fields: Fields, *, continues: bool, opens: bool) -> Json:
    given = fields.take("chat_template_kwargs", dict, {})
    if refused := sorted(given.keys() & _NOT_VARIABLES):
        message = f"chat_template_kwargs may not set {refused[0]}"
        raise ApiError(400, message, "chat_template_kwargs")
    return {"continue_final_message": continues, "add_generation_prompt": opens, **given}


def _message(message: Any) -> Json:
    role = message.get("role") if isinstance(message, dict) else None
    if not isinstance(role, str) or role not in _ROLES:
        raise ApiError(400, f"each message needs a role among {', '.join(_ROLES)}", "messages")
    if message.get("function_call"):
        raise unsupported("a message's function_call", "messages", "use tool_calls")
    # A client that sends our answer back adds these fields, empty, and templates test for them.
    return {name: value for name, value in message.items() if value not in (None, [])}


class Reply(choices.Choices):
    id_prefix = "chatcmpl-"
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"
    _opened = False

    @cached_property
    def _calls(self) -> Counter[Completion]:
        return Counter()

    def _content(self, seq: Completion, before: Progress, now: Progress, first: bool) -> Json:
        message: Json = ({"role": "assistant"} if first else {}) | {"content": ""}
        for part in parts_between(seq, before, now):
            if part.kind == "text":
                message["content"] += part.text
            elif part.kind == "reasoning":
                message["reasoning"] = message.get("reasoning", "") + part.text
                message["reasoning_content"] = message["reasoning"]
            elif part.id or part.pieces:
                message.setdefault("tool_calls", []).append(self._tool_call(seq, part))
        if "tool_calls" in message:
            message["content"] = message["content"] or None
        scores = None
        if (top := seq.params.logprobs) is not None and now.tokens:
            tokens, new = choices.tokens_between(seq, before, now), slice(before.tokens, now.tokens)
            scores = logprobs.for_chat(self._tokenizer, tokens, seq.logprobs[new], top)
        return {"delta" if self._call.stream else "message": message, "logprobs": scores}

    def _tool_call(self, seq: Completion, part: Part) -> Json:
        """The id and the name come once, as clients join whatever is repeated."""
        call: Json = {"function": {"arguments": part.text}}
        if part.id:
            self._calls[seq] += 1
            function = {"name": part.name, "arguments": part.text}
            call = {"id": part.id, "type": "function", "function": function}
        return {"index": self._calls[seq] - 1, **call} if self._call.stream else call

    def _streamed(self, seq: Completion, now: Progress) -> list[Json]:
        # The role comes alone: the openai client counts a first chunk's logprobs twice.
        opening = [] if seq in self._given else [self._choice(seq, NOTHING)]
        return [*opening, self._choice(seq, now)]

    def _extras(self) -> Json:
        opened, self._opened = self._opened, True
        return {} if opened else self._about_prompt(self._job.completions[0])
