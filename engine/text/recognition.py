"""Tells from a chat template how its model writes reasoning and tool calls."""

import contextlib
import json
from typing import Any

from .chat import ChatTemplate
from .reply import syntaxes
from .reply.syntaxes import SYNTAXES, Syntax, Thinking
from .tokenizer import Tokenizer
from .tools import Tool

_NAME, _KEY, _ID = "probed_tool", "probed_key", "probe0001"


def thinking_of(source: str, tokenizer: Tokenizer) -> Thinking | None:
    """A template need not mention the tags of a model that has tokens for them."""
    if syntaxes.CHANNEL in source and syntaxes.MESSAGE in source:
        return syntaxes.CHANNELS
    if all(tag in source for tag in ("<think>", *syntaxes.THINK_AND_RESPOND.wrapper)):
        return syntaxes.THINK_AND_RESPOND
    kinds = syntaxes.THINK, syntaxes.GEMMA_THOUGHT, syntaxes.MISTRAL_THINK
    mentioned = [kind for kind in kinds if kind.open in source or kind.close in source]
    return next(iter(mentioned or [one for one in kinds if one.close in tokenizer.added_ids]), None)


def syntax_of(template: ChatTemplate, source: str) -> Syntax | None:
    """The one in which it writes a past call. If it writes none, the one that it describes."""
    if written := "".join(_a_past_call(template, source).replace(f"[CALL_ID]{_ID}", "").split()):
        return next((one for one in SYNTAXES.values() if _expected(one) in written), None)
    described = (one for one in SYNTAXES.values() if one.signs)
    return next((one for one in described if all(sign in source for sign in one.signs)), None)


def shows_later_system_messages(template: ChatTemplate, source: str) -> bool:
    """Many templates drop or refuse any but the first."""
    roles = "system", "system", "user", "assistant", "system", "user"
    messages = [{"role": role, "content": f"{_KEY}{at}"} for at, role in enumerate(roles)]
    with contextlib.suppress(ValueError):
        text = template.render(messages, {"chat_template": source})
        return all(message["content"] in text for message in messages)
    return False


def _a_past_call(template: ChatTemplate, source: str) -> str:
    tools = [Tool(_NAME, "a", {"type": "object", "properties": {}}, False).shown()]
    arguments: Any
    for arguments in ({_KEY: "a"}, json.dumps({_KEY: "a"})):
        function = {"name": _NAME, "arguments": arguments}
        calls = [{"id": _ID, "type": "function", "function": function}]
        messages: list[Any] = [
            {"role": "user", "content": "a"},
            {"role": "assistant", "content": "", "tool_calls": calls},
            {"role": "tool", "content": "a", "tool_call_id": _ID, "name": _NAME},
        ]
        with contextlib.suppress(ValueError):
            if _KEY in (
                text := template.render(messages, {"chat_template": source, "tools": tools})
            ):
                return text
    return ""


def _expected(syntax: Syntax) -> str:
    """The probe's call as far as its value, without whitespace."""
    if pairs := syntax.pairs:
        key = pairs.open + pairs.before_key + _KEY + pairs.after_key
    else:
        key = f"{{{_KEY}:{syntax.quote}" if syntax.quote else f'{{"{_KEY}":'
    return "".join((syntax.lead(_NAME) + key).split())
