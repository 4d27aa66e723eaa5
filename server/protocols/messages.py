"""Anthropic's /v1/messages, and its count_tokens."""

import json
from typing import Any

from ...engine.text.generation import Generation
from ...engine.text.prompts import PromptEncoder
from .. import sampling
from ..call import Call, Chat, Json
from ..errors import ApiError
from ..fields import Fields, member, parts_of, text_of, unsupported
from . import chat, tokens
from .blocks import Block, Blocks
from .history import History, function
from .parts import Part
from .reply import encode, event, new_id

_OFF: dict[str, list[Any]] = {
    "context_management.edits": [[], [{"type": "clear_thinking_20251015", "keep": "all"}]],
    "mcp_servers": [[]],
}
#: `safeguards` asks for verdicts on calls. Claude Code makes its own when a reply has none.
_HARMLESS = "diagnostics", "inference_geo", "safeguards", "speed", "thinking.display"
#: Claude Code's first system block. It differs with each request, and would spoil the prefix cache.
_BILLING = "x-anthropic-billing-header:"
#: The client's tool runner asks for a thread. Given this code, it goes on without one.
_NO_THREADS = "thread_unsupported_request"
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
#: The effort for a budget_tokens of at least so many.
_BUDGETS = {16384: "high", 4096: "medium", 0: "low"}
#: Clients drop a thinking block that has none. It proves nothing, and is not read.
_SIGNATURE = "verikern"
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_ERRORS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


def anthropic_error(error: ApiError) -> Json:
    kind = _ERRORS.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
    more = {"details": {"error_code": error.code}} if error.code == _NO_THREADS else {}
    return {"type": "error", "error": {"type": kind, "message": error.message, **more}}


def read(fields: Fields, generation: Generation) -> Call:
    conversation = _conversation(fields)
    own = {
        "max_tokens": fields.count("max_tokens", 1),
        "stop": fields.take("stop_sequences", list),
        "structured_outputs": _constraint(fields),
    }
    user = member(fields.take("metadata", dict, {}), "user_id", str, "metadata", "")
    call = Call(
        size=fields.size,
        cache_labels=sampling.cache_labels(fields, user),
        prompts=[conversation],
        params=sampling.params(fields, generation, own),
        stream=fields.take("stream", bool, False),
        kept={"thinks": conversation.reasoning_effort != "none"},
    )
    fields.finish(_OFF, _HARMLESS)
    return call


def count_tokens(fields: Fields, encoder: PromptEncoder) -> Json:
    conversation = _conversation(fields)
    _constraint(fields)
    fields.finish(_OFF, _HARMLESS)
    return {"input_tokens": len(tokens.ids_of(conversation, encoder))}


def _constraint(fields: Fields) -> Json | None:
    return sampling.constraint(fields.take("output_config.format"), "output_config.format")


def _conversation(fields: Fields) -> Chat:
    if "thread" in fields:
        message = "thread is not supported; nothing is stored, so send the whole conversation"
        raise ApiError(400, message, "thread", _NO_THREADS)
    fields.open("thinking", "output_config", "tool_choice", "context_management")
    history = History()
    _add(history, "system", fields.take("system", default=[]), "system")
    for message in fields.need("messages", list):
        role = member(message, "role", str, "messages")
        if role not in ("user", "assistant", "system"):
            raise ApiError(400, "each message needs the role user, assistant or system", "messages")
        _add(history, role, message.get("content"), "messages")
    messages = history.messages()
    continues = any(m["role"] == "assistant" and "tool_calls" not in m for m in messages[-1:])
    return Chat(
        messages=messages,
        variables=chat.variables(fields, continues=continues, opens=not continues),
        tools=list(map(_tool, fields.take("tools", list, []))),
        tool_choice=_choice(fields),
        parallel_tool_calls=not fields.take("tool_choice.disable_parallel_tool_use", bool, False),
        reasoning_effort=_effort(fields),
    )


def _add(history: History, role: str, content: Any, param: str) -> None:
    for block in parts_of(content, param):
        match block["type"], role:
            case "tool_use", "assistant":
                id, name = (member(block, one, str, param) for one in ("id", "name"))
                history.call(id, name, member(block, "input", dict, param))
            case "tool_result", "user":
                text = text_of(block.get("content") or "", param)
                text = f"Error: {text}" if member(block, "is_error", bool, param, False) else text
                history.result(member(block, "tool_use_id", str, param), text)
            case "thinking", "assistant":
                history.reasoning(member(block, "thinking", str, param))
            case "redacted_thinking", "assistant":
                pass  # only Anthropic's models can read it
            case _:
                text = text_of([block], param)
                if role != "system" or (text and not text.startswith(_BILLING)):
                    history.text(role, text)


def _tool(tool: Any) -> Json:
    if (kind := member(tool, "type", str, "tools", "custom")) != "custom":
        raise unsupported(f"a tool of the type {kind!r:.40}", "tools", "give its input_schema")
    description = member(tool, "description", str, "tools", "")
    for example in member(tool, "input_examples", list, "tools", []):
        description += f"\nExample: {json.dumps(example, ensure_ascii=False)}"
    name, schema = member(tool, "name", str, "tools"), member(tool, "input_schema", dict, "tools")
    return function(name, description, schema, member(tool, "strict", bool, "tools", False))


def _choice(fields: Fields) -> str | Json:
    if (kind := fields.take("tool_choice.type", str, "auto")) == "tool":
        return {"type": "function", "function": {"name": fields.need("tool_choice.name", str)}}
    if kind not in _CHOICES:
        raise ApiError(400, "tool_choice.type must be auto, any, tool or none", "tool_choice.type")
    return _CHOICES[kind]


def _effort(fields: Fields) -> str:
    kind, effort = fields.take("thinking.type", str), fields.take("output_config.effort", str)
    budget = fields.count("thinking.budget_tokens", 0)
    if kind not in (None, "disabled", "enabled", "adaptive"):
        raise ApiError(400, "thinking.type must be enabled, adaptive or disabled", "thinking.type")
    if kind == "disabled" or not (kind or effort):
        return "none"
    if budget is None:
        return str(effort or "medium")
    return str(effort or next(level for least, level in _BUDGETS.items() if budget >= least))


class Reply(Blocks):
    def opening(self) -> bytes:
        return event({"type": "message_start", "message": self._message()})

    def heartbeat(self) -> bytes:
        return event({"type": "ping"})

    def closing(self) -> bytes:
        delta = {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
        return event(delta) + event({"type": "message_stop"})

    def failure(self, error: ApiError) -> bytes:
        return event(anthropic_error(error))

    def _parts(self, parts: list[Part]) -> list[Part]:
        """A client that did not ask for thinking expects its answer in the first block."""
        return [part for part in parts if part.kind != "reasoning" or self._call.kept["thinks"]]

    def _message(self) -> Json:
        return {
            "id": new_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }

    def _whole(self) -> bytes:
        """A call's arguments go in as the model wrote them: parsing could change a number."""
        content = b",".join(
            encode(_content(block)).removesuffix(b"{}}") + block.text.encode() + b"}"
            if block.kind == "call"
            else encode(_content(block))
            for block in self._blocks
        )
        message = encode(self._message() | self._stop())
        return message.replace(b'"content":[]', b'"content":[' + content + b"]", 1)

    def _stop(self) -> Json:
        seq, now = self._seq, self._given[self._seq]
        reason, string = "end_turn", None
        if now.finish_reason == "length":
            full = len(seq.tokens) == seq.max_length and now.tokens != seq.params.max_tokens
            reason = "model_context_window_exceeded" if full else "max_tokens"
        elif now.finish_reason == "tool_calls":
            reason = "tool_use"
        elif isinstance(seq.stop_reason, str):
            reason, string = "stop_sequence", seq.stop_reason
        return {"stop_reason": reason, "stop_sequence": string}

    def _usage(self) -> Json:
        used = self._used()
        return {
            "input_tokens": used.prompt - used.cached,
            "cache_read_input_tokens": used.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": used.output,
        }

    def _opened(self, block: Block) -> list[Json]:
        return [_about("start", block, content_block=_content(block))]

    def _grew(self, block: Block, text: str) -> Json:
        kind, name = _DELTAS[block.kind]
        return _about("delta", block, delta={"type": kind, name: text})

    def _closed(self, block: Block) -> list[Json]:
        signed = _about("delta", block, delta={"type": "signature_delta", "signature": _SIGNATURE})
        return [signed] * (block.kind == "reasoning") + [_about("stop", block)]


def _about(change: str, block: Block, **more: Any) -> Json:
    return {"type": f"content_block_{change}", "index": block.index, **more}


def _content(block: Block) -> Json:
    text = block.text
    if block.kind == "call":
        return {"type": "tool_use", "id": block.id, "name": block.name, "input": {}}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": _SIGNATURE if text else ""}
    return {"type": "text", "text": text}
