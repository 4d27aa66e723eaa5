"""Gets a conversation and its tools through a template, with nothing left out."""

import functools
import itertools
import json
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ...registry import UnsupportedError
from . import history
from .chat import ChatTemplate, Message
from .history import Turns
from .recognition import shows_later_system_messages, syntax_of, thinking_of
from .reply import syntaxes
from .reply.form import Place, ReplyForm
from .reply.syntaxes import Syntax, Thinking
from .tokenizer import Tokenizer
from .tools import Tool, Tools

#: Each with the nearest of the three levels that templates know.
EFFORTS = {
    **dict.fromkeys(("none", "minimal", "low"), "low"),
    "medium": "medium",
    **dict.fromkeys(("high", "xhigh", "max"), "high"),
}
_REMEMBERED_TEMPLATES = 8
_TAG = f"tag{secrets.randbelow(10**12):012}x"
_TAGS = re.compile(_TAG + "[0-9]+x")

Rewrite = Callable[[Turns], Turns]


class Conversations:
    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer) -> None:
        self._template, self._tokenizer = template, tokenizer
        remembered = functools.lru_cache(_REMEMBERED_TEMPLATES)
        self._syntax = remembered(functools.partial(syntax_of, template))
        self._shows_later = remembered(functools.partial(shows_later_system_messages, template))

    def render(
        self,
        messages: Sequence[Message],
        variables: Mapping[str, Any],
        tools: Tools | None,
        effort: str | None,
    ) -> tuple[str, ReplyForm | None]:
        """The prompt, as `ChatTemplate.render` gives it, and the form of a reply that has one."""
        if tools and variables.get("tools"):
            raise ValueError("tools must not also be among the template's variables")
        listed = tools.listed if tools else ()
        source = self._template.source({**variables, **_shown(listed)})
        thinking, turns = thinking_of(source, self._tokenizer), history.read_history(messages)
        variables = {**_effort_variables(effort), **variables, "chat_template": source}
        if any(turn["role"] == "system" for turn in turns[1:]) and not self._shows_later(source):
            turns = history.with_one_system_message(turns)
        syntax = None
        if tools or any("tool_calls" in turn or turn["role"] == "tool" for turn in turns):
            syntax = self._syntax(source)
            if listed and not syntax:
                raise UnsupportedError(
                    "this model cannot call tools: its chat template has none of the known "
                    f"syntaxes for a call ({', '.join(syntaxes.SYNTAXES)})"
                )
            turns = self._fitted(turns, variables, listed, syntax)
        rendered = self._template.render(turns, variables | _shown(listed))
        tools = tools if syntax else None
        if not (thinking or tools):
            return rendered, None
        continued = bool(variables.get("continue_final_message"))
        place = _place(thinking, turns[-1]["content"] if continued else rendered, continued)
        if thinking and effort == "none" and not continued and not variables["enable_thinking"]:
            closing = _closing(thinking, place)
            rendered, place = rendered + closing, "reasoned" if closing else place
        form = ReplyForm(self._tokenizer, thinking, place, continued)
        return rendered, replace(form, syntax=syntax, tools=tools) if tools else form

    def _fitted(
        self,
        turns: Turns,
        variables: dict[str, Any],
        tools: Sequence[Tool],
        syntax: Syntax | None,
    ) -> Turns:
        """The first arrangement in which the template shows every tool, call and result.

        Each is tried with a tag in place of each of those, and the tags are then looked for.
        """
        own, turns = self._template.own, _as_expected(turns, syntax)
        if tools and syntax and syntax.reminder and turns[0]["role"] == "system":
            turns = _instructed(turns, own(syntax.reminder))
        rewrites: list[Rewrite] = [list, history.one_call_a_turn, history.with_text_arguments]
        writable = syntax if syntax and syntax.writable else None
        if writable:
            rewrites.append(lambda turns: history.with_calls_in_content(turns, writable, own))
        tagged, tagged_tools, meanings = _tagged(turns, tools)
        refusals, dropped = [], []
        for explain, rewrite in itertools.product(range(1 + bool(tools and writable)), rewrites):

            def arranged(turns: Turns, tools: Sequence[Tool], explain: int = explain) -> Turns:
                return _instructed(turns, _explained(tools, writable, own)) if explain else turns

            trial = rewrite(arranged(tagged, tagged_tools))
            try:
                rendered = self._template.render(trial, variables | _shown(tagged_tools))
            except ValueError as error:
                refusals.append(error)
                continue
            shown = set(_TAGS.findall(rendered))
            if not (dropped := [what for tag, what in meanings.items() if tag not in shown]):
                return rewrite(arranged(turns, tools))
        if not dropped:
            raise ValueError(_TAGS.sub("...", str(refusals[0])))
        raise UnsupportedError(f"the model's chat template would leave out {dropped[0]}")


def _shown(tools: Sequence[Tool]) -> dict[str, Any]:
    return {"tools": [tool.shown() for tool in tools]} if tools else {}


def _as_expected(turns: Turns, syntax: Syntax | None) -> Turns:
    if syntax and syntax.remarks_as_reasoning:
        return history.with_remarks_as_reasoning(turns)
    return history.with_short_ids(turns) if syntax and syntax.short_ids else turns


def _tagged(turns: Turns, tools: Sequence[Tool]) -> tuple[Turns, list[Tool], dict[str, str]]:
    meanings: dict[str, str] = {}

    def tag(meaning: str) -> str:
        meanings[new := f"{_TAG}{len(meanings)}x"] = meaning
        return new

    def tag_call(call: dict[str, Any]) -> dict[str, Any]:
        name = call["function"]["name"]
        arguments = {"a": tag(f"a past call to {name!r:.140}")}
        return call | {"function": {"name": name, "arguments": arguments}}

    tools = [replace(tool, name=tag(f"the tool {tool.name!r}")) for tool in tools]
    turns = [
        turn | {"content": tag("a tool's result")} if turn["role"] == "tool" else turn
        for turn in history.with_calls(turns, tag_call)
    ]
    return turns, tools, meanings


def _explained(tools: Sequence[Tool], syntax: Syntax | None, own: Callable[[str], str]) -> str:
    """For a template that never says which tools there are."""
    assert syntax
    functions = [json.dumps(tool.shown()["function"], ensure_ascii=False) for tool in tools]
    if syntax.listing:
        before, after = map(own, syntax.listing)
        return f"{before}[{', '.join(functions)}]{after}"
    listing = "\n".join(functions)
    example = history.written(syntax, [("tool_name", {"parameter": "value"})], own)
    return f"You can call these tools:\n{listing}\n\nWrite a call exactly like this:\n{example}"


def _instructed(turns: Turns, instruction: str) -> Turns:
    if turns[0]["role"] != "system":
        return [{"role": "system", "content": instruction}, *turns]
    return [turns[0] | {"content": f"{turns[0]['content']}\n\n{instruction}"}, *turns[1:]]


def _effort_variables(effort: object) -> dict[str, Any]:
    if effort is None:
        return {}
    if not isinstance(effort, str) or effort not in EFFORTS:
        raise ValueError(
            f"reasoning_effort must be one of {', '.join(EFFORTS)}, not {effort!r:.40}"
        )
    thinks = effort != "none"
    return {"reasoning_effort": EFFORTS[effort], "enable_thinking": thinks, "thinking": thinks}


def _place(thinking: Thinking | None, text: str, continued: bool) -> Place:
    """`text` is the prompt, or the message that the reply continues."""
    if continued:
        unclosed = (
            thinking and text.lstrip().startswith(thinking.open) and thinking.close not in text
        )
        return "reasoning" if unclosed else "answer"
    if thinking and text.rstrip().endswith(thinking.open):
        return "reasoning"
    if thinking is syntaxes.CHANNELS:  # every prompt ends as its reasoning does
        return "start"
    return "reasoned" if thinking and text.rstrip().endswith(thinking.close) else "start"


def _closing(thinking: Thinking, place: Place) -> str:
    """What ends the reasoning in a prompt whose template has no switch for it."""
    if place == "reasoning":
        return thinking.close
    return thinking.open + thinking.close if thinking is syntaxes.CHANNELS else ""
