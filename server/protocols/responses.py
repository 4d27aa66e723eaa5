"""OpenAI's /v1/responses. Nothing is stored, so each request brings its whole conversation."""

import time
from collections.abc import Iterator
from itertools import count
from typing import Any

from ...engine.text.generation import Generation
from ...engine.text.tokenizer import Tokenizer
from ...engine.text.tools import check_no_stray_schema
from ...registry import warn_once
from .. import sampling
from ..call import Call, Chat, Json
from ..errors import ApiError
from ..fields import Fields, member, text_of, unsupported
from ..job import Job
from . import chat
from .blocks import Block, Blocks
from .history import History, function
from .reply import encode, event, new_id

_OFF: dict[str, list[Any]] = {
    "background": [False],
    "truncation": ["disabled"],
    "top_logprobs": [0],
    "text.verbosity": ["medium"],
    "reasoning.context": ["auto"],
    "reasoning.mode": ["standard"],
}
#: The reasoning itself is returned, and no summary of it. Only built-in tools' calls are counted.
_HARMLESS = (
    "max_tool_calls",
    "reasoning.summary",
    "reasoning.generate_summary",
    "stream_options.include_usage",
    "stream_options.reasoning_summary_delivery",
)
#: OpenAI's own servers run these. Codex offers them unasked, so they are left out and not refused.
_LEFT_OUT = "web_search", "web_search_preview", "image_generation"
_ROLES = "system", "developer", "user", "assistant"
_STATELESS = "nothing is stored, so send the whole conversation as input"
_STREAMS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}
_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_NO_PARAMETERS = {"type": "object", "properties": {}}


def read(fields: Fields, generation: Generation) -> Call:
    for name in ("previous_response_id", "conversation"):
        if name in fields:
            raise unsupported(name, name, _STATELESS)
    fields.open("text", "reasoning", "stream_options")
    if "message.output_text.logprobs" in fields.take("include", list, []):
        raise unsupported("message.output_text.logprobs", "include", "use chat completions")
    tools = list(filter(_offered, fields.take("tools", list, [])))
    functions = [one for tool in tools for one in _functions(tool)]
    instructions, format = fields.take("instructions", str), fields.take("text.format")
    choice = fields.take("tool_choice", default="auto")
    conversation = Chat(
        messages=_messages(instructions, fields.need("input", object)),
        variables=chat.variables(fields, continues=False, opens=True),
        tools=[function for function, _ in functions],
        tool_choice=_choice(choice),
        parallel_tool_calls=fields.take("parallel_tool_calls", bool, True),
        reasoning_effort=fields.take("reasoning.effort", str),
    )
    own = {
        "max_tokens": fields.count("max_output_tokens", 1),
        "structured_outputs": sampling.constraint(format, "text.format"),
    }
    params = sampling.params(fields, generation, own)
    settings = {
        "instructions": instructions,
        "max_output_tokens": own["max_tokens"],
        "metadata": fields.take("metadata", dict, {}),
        "parallel_tool_calls": conversation.parallel_tool_calls,
        "reasoning": {"effort": conversation.reasoning_effort, "summary": None},
        "temperature": params.temperature,
        "text": {"format": format or {"type": "text"}},
        "tool_choice": choice,
        "tools": tools,
        "top_p": params.top_p,
    }
    encode(settings)  # which refuses a NaN, while there is still a status to send
    names = {function["function"]["name"]: name for function, name in functions}
    call = Call(
        size=fields.size,
        cache_labels=sampling.cache_labels(fields),
        prompts=[conversation],
        params=params,
        stream=fields.take("stream", bool, False),
        kept={"settings": settings, "names": names},
    )
    fields.finish(_OFF, _HARMLESS)
    return call


def _offered(tool: Any) -> bool:
    if left_out := (kind := member(tool, "type", str, "tools")) in _LEFT_OUT:
        warn_once(f"A client offered the tool {kind}, which only OpenAI runs. It is left out.")
    return not left_out


def _functions(tool: Json) -> Iterator[tuple[Json, Json]]:
    """Each as a chat's tool, with the fields that name it in a call."""
    namespace, about, members = "", "", [tool]
    if tool["type"] == "namespace":
        namespace = member(tool, "name", str, "tools")
        about = member(tool, "description", str, "tools", "")
        members = member(tool, "tools", list, "tools")
    for one in members:
        if (kind := member(one, "type", str, "tools")) != "function":
            raise unsupported(f"a tool of the type {kind!r:.40}", "tools", "use a function")
        name = {"name": member(one, "name", str, "tools")}
        name |= {"namespace": namespace} if namespace else {}
        description = f"{about}\n{member(one, 'description', str, 'tools', '')}".strip()
        if not one.get("parameters"):
            check_no_stray_schema("tools", one)
        parameters = member(one, "parameters", dict, "tools", _NO_PARAMETERS)
        strict = member(one, "strict", bool, "tools", False)
        yield function(_flat_name(name, "tools"), description, parameters, strict), name
        about = ""  # the model needs it once


def _flat_name(named: Json, param: str) -> str:
    """Models know no namespaces."""
    namespace, name = member(named, "namespace", str, param, ""), member(named, "name", str, param)
    return f"{namespace.rstrip('_')}__{name}" if namespace else str(name)


def _choice(choice: Any) -> str | Json:
    if isinstance(choice, str):
        return choice
    if (kind := member(choice, "type", str, "tool_choice")) == "allowed_tools":
        some = list(map(_choice, member(choice, "tools", list, "tool_choice")))
        return {"type": kind, kind: {"mode": choice.get("mode"), "tools": some}}
    if kind != "function":
        raise unsupported(f"a tool_choice of the type {kind!r:.40}", "tool_choice")
    return {"type": "function", "function": {"name": _flat_name(choice, "tool_choice")}}


def _messages(instructions: str | None, given: Any) -> list[Json]:
    history = History()
    if instructions:
        history.text("system", instructions)
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    if not isinstance(items, list):
        raise ApiError(400, "input must be a string or a list", "input")
    for item in items:
        match member(item, "type", str, "input", "message"):
            case "message" if item.get("role") in _ROLES:
                history.text(item["role"], text_of(item.get("content"), "input"))
            case "message":
                raise ApiError(400, f"each message needs a role among {', '.join(_ROLES)}", "input")
            case "reasoning":
                history.reasoning(text_of(item.get("content") or [], "input"))
            case "function_call":
                id, arguments = (member(item, n, str, "input") for n in ("call_id", "arguments"))
                history.call(id, _flat_name(item, "input"), arguments)
            case "function_call_output":
                id = member(item, "call_id", str, "input")
                history.result(id, text_of(item.get("output"), "input"))
            case kind:
                advice = _STATELESS if kind == "item_reference" else ""
                raise unsupported(f"an input item of the type {kind!r:.40}", "input", advice)
    return history.messages()


class Reply(Blocks):
    repeats = True

    def __init__(self, call: Call, job: Job, tokenizer: Tokenizer, model: str) -> None:
        super().__init__(call, job, tokenizer, model)
        self._id, self._created, self._numbers = new_id(""), int(time.time()), count()

    def opening(self) -> bytes:
        return self._about("created", self._response("in_progress")) + self.heartbeat()

    def heartbeat(self) -> bytes:
        return self._about("in_progress", self._response("in_progress"))

    def closing(self) -> bytes:
        response = self._finished()
        return self._about(response["status"], response)

    def failure(self, error: ApiError) -> bytes:
        cause = {"code": "server_error" if error.status >= 500 else "invalid_prompt"}
        failed = self._response("failed") | {"error": cause | {"message": error.message}}
        return self._about("failed", failed)

    def _about(self, change: str, response: Json) -> bytes:
        return self._event({"type": f"response.{change}", "response": response})

    def _event(self, data: Json) -> bytes:
        return event(data | {"sequence_number": next(self._numbers)})

    def _response(self, status: str) -> Json:
        return {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": self._created,
            "model": self._model,
            "status": status,
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "store": False,
            **self._call.kept["settings"],
        }

    def _whole(self) -> bytes:
        return encode(self._finished())

    def _finished(self) -> Json:
        used, cut = self._used(), self._given[self._seq].finish_reason == "length"
        return self._response("incomplete" if cut else "completed") | {
            "output": [self._item(block) for block in self._blocks if not block.is_open_call],
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "usage": {
                "input_tokens": used.prompt,
                "input_tokens_details": {"cached_tokens": used.cached, "cache_write_tokens": 0},
                "output_tokens": used.output,
                "output_tokens_details": {"reasoning_tokens": used.reasoning},
                "total_tokens": used.prompt + used.output,
            },
        }

    def _opened(self, block: Block) -> list[Json]:
        item = self._item(block) | {"status": "in_progress"}
        if block.kind == "call":
            return [_about_item("added", block, item)]
        added = self._inside(block, "content_part.added", part=_part(block))
        return [_about_item("added", block, item | {"content": []}), added]

    def _grew(self, block: Block, text: str) -> Json:
        return self._inside(block, f"{_STREAMS[block.kind]}.delta", delta=text)

    def _closed(self, block: Block) -> list[Json]:
        if block.is_open_call:  # Codex would run it, and keep it in its history
            return []
        item, done = self._item(block), f"{_STREAMS[block.kind]}.done"
        if block.kind == "call":
            inner = [self._inside(block, done, arguments=block.text, name=item["name"])]
        else:
            part = self._inside(block, "content_part.done", part=_part(block))
            inner = [self._inside(block, done, text=block.text), part]
        return [*inner, _about_item("done", block, item)]

    def _inside(self, block: Block, kind: str, /, **more: Any) -> Json:
        place: Json = {"item_id": self._item_id(block), "output_index": block.index}
        place |= {} if block.kind == "call" else {"content_index": 0}
        place |= {"logprobs": []} if kind.startswith("output_text") else {}
        return {"type": f"response.{kind}", **place, **more}

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._id}{block.index}"

    def _item(self, block: Block) -> Json:
        item = {"id": self._item_id(block), "status": "incomplete" if block.cut else "completed"}
        if block.kind == "call":
            name = self._call.kept["names"].get(block.name, {"name": block.name})
            call = {"call_id": block.id, **name}
            return {"type": "function_call", **call, "arguments": block.text, **item}
        if block.kind == "reasoning":
            return {"type": "reasoning", "summary": [], "content": [_part(block)], **item}
        return {"type": "message", "role": "assistant", "content": [_part(block)], **item}


def _about_item(change: str, block: Block, item: Json) -> Json:
    return {"type": f"response.output_item.{change}", "output_index": block.index, "item": item}


def _part(block: Block) -> Json:
    more: Json = {"annotations": []} if block.kind == "text" else {}
    return {"type": _STREAMS[block.kind], "text": block.text, **more}
