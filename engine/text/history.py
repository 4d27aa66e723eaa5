"""Past calls, results and reasoning, in the shapes that templates take."""

import itertools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from .chat import Message, plain_messages
from .reply.events import ToolCall
from .reply.syntaxes import Syntax

Turns = list[dict[str, Any]]
#: Templates differ in which they read.
_REASONING = "reasoning", "reasoning_content", "thinking"


def read_history(messages: Sequence[Message]) -> Turns:
    """Every call gets an id, and a dict for its arguments. Results follow in the calls' order."""
    turns: Turns = []
    ids = (f"call{number:05}" for number in itertools.count())
    for is_result, group in itertools.groupby(plain_messages(messages), _is_result):
        if is_result:
            turns += _matched(list(group), turns[-1].get("tool_calls", []) if turns else [])
            continue
        for turn in group:
            if not isinstance(calls := turn.pop("tool_calls", None) or [], list | tuple):
                raise ValueError("a message's tool_calls must be a list")
            if calls:
                turn["tool_calls"] = [_call(call, next(ids)) for call in calls]
            if thought := next(filter(None, [turn.pop(key, None) for key in _REASONING]), None):
                if not isinstance(thought, str):
                    raise ValueError("a message's reasoning must be a string")
                turn |= dict.fromkeys(_REASONING, thought)
            turns.append(turn)
    return turns


def _is_result(turn: Message) -> bool:
    return bool(turn["role"] == "tool")


def _call(call: object, spare_id: str) -> dict[str, Any]:
    call = asdict(call) if isinstance(call, ToolCall) else call
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(name := function.get("name"), str):
        raise ValueError("each of tool_calls must be {'function': {'name': ..., 'arguments': ...}}")
    assert isinstance(call, Mapping)
    arguments = function.get("arguments") or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        json.dumps(arguments)
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(
            f"the arguments of a call to {name!r:.140} are not JSON: {error}"
        ) from None
    if not isinstance(arguments, dict):
        raise ValueError(f"the arguments of a call to {name!r:.140} must be a JSON object")
    function = {"name": name, "arguments": arguments}
    return {"id": str(call.get("id") or spare_id), "type": "function", "function": function}


def _matched(results: Turns, calls: Turns) -> Turns:
    """Most templates show no ids, so that only its place ties a result to its call."""
    places: dict[str, list[int]] = {}
    for place, call in reversed(list(enumerate(calls))):
        places.setdefault(call["id"], []).append(place)
    named, others = {}, []
    for result in results:
        if left := places.get(str(result.get("tool_call_id"))):
            named[left.pop()] = result
        else:
            others.append(result)
    rest = iter(others)
    ordered = [named.get(place) or next(rest, None) for place in range(len(calls))]
    found: Turns = []
    for place, (call, one) in enumerate(zip(calls, ordered, strict=True)):
        if one and len(found) < place:
            raise ValueError(
                f"the call {calls[len(found)]['id']!r:.80} has no result, and a later call's "
                "would be taken for it"
            )
        if one:
            found.append(one | {"tool_call_id": call["id"], "name": call["function"]["name"]})
    return [*found, *rest]


def with_calls(turns: Turns, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Turns:
    return [
        turn | {"tool_calls": list(map(change, turn["tool_calls"]))}
        if "tool_calls" in turn
        else turn
        for turn in turns
    ]


def with_remarks_as_reasoning(turns: Turns) -> Turns:
    """What a message says beside its calls joins its reasoning."""

    def joined(turn: dict[str, Any]) -> dict[str, Any]:
        thought = f"{turn.get('reasoning', '')}\n\n{turn['content']}".strip()
        return turn | dict.fromkeys(_REASONING, thought) | {"content": ""}

    return [joined(turn) if "tool_calls" in turn and turn["content"] else turn for turn in turns]


def with_one_system_message(turns: Turns) -> Turns:
    """The first few become one. A later one becomes the user's, with any of those beside it."""
    found: Turns = []
    for prompts, group in itertools.groupby(turns, lambda turn: turn["role"] in ("system", "user")):
        some = list(group)
        if prompts and not found:
            first = list(itertools.takewhile(_is_system, some))
            found, some = _as_one("system", first), some[len(first) :]
        found += _as_one("user", some) if any(map(_is_system, some)) else some
    return found


def _is_system(turn: Message) -> bool:
    return bool(turn["role"] == "system")


def _as_one(role: str, turns: Turns) -> Turns:
    content = "\n\n".join(turn["content"] for turn in turns)
    return [first | {"role": role, "content": content} for first in turns[:1]]


def with_short_ids(turns: Turns) -> Turns:
    short: dict[str, str] = {}

    def shorten(id: object) -> str:
        return short.setdefault(str(id), f"call{len(short):05}")

    return [
        turn | {"tool_call_id": shorten(turn.get("tool_call_id"))} if _is_result(turn) else turn
        for turn in with_calls(turns, lambda call: call | {"id": shorten(call["id"])})
    ]


def with_text_arguments(turns: Turns) -> Turns:
    def change(call: dict[str, Any]) -> dict[str, Any]:
        text = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": text}}

    return with_calls(turns, change)


def one_call_a_turn(turns: Turns) -> Turns:
    """Each is followed by its result."""
    found: Turns = []
    waiting: Iterator[dict[str, Any]] = iter(())
    for turn in [*turns, {"role": ""}]:
        if _is_result(turn):
            for later in waiting if found and _answers_another(turn, found[-1]) else ():
                found.append(later)
                if not _answers_another(turn, later):
                    break
            found.append(turn)
            continue
        first, *others = turn.get("tool_calls", [None])
        found += *waiting, turn | {"tool_calls": [first]} if first else turn
        waiting = ({"role": "assistant", "content": "", "tool_calls": [one]} for one in others)
    return found[:-1]


def _answers_another(result: Message, before: Message) -> bool:
    return all(call["id"] != result.get("tool_call_id") for call in before.get("tool_calls", ()))


def with_calls_in_content(turns: Turns, syntax: Syntax, own: Callable[[str], str]) -> Turns:
    """For a template that shows only a message's content."""
    turns = list(map(dict, turns))
    for turn in turns:
        if calls := [call["function"] for call in turn.pop("tool_calls", ())]:
            pairs = [(call["name"], call["arguments"]) for call in calls]
            turn["content"] += "\n" * bool(turn["content"]) + written(syntax, pairs, own)
    return turns


def written(
    syntax: Syntax, calls: Sequence[tuple[str, Mapping[str, Any]]], own: Callable[[str], str]
) -> str:
    return "".join(text if at % 2 else own(text) for at, text in enumerate(syntax.written(calls)))
