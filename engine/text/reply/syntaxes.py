"""How models write reasoning and tool calls. The parser and the grammar both follow these.

In every string here, a space or a newline stands for optional whitespace, except at either end
of a bare string.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from typing import Any

TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")


@dataclass(frozen=True)
class Thinking:
    open: str
    close: str
    #: Tags that the model puts around its answer.
    wrapper: tuple[str, ...] = ()


THINK = Thinking("<think>", "</think>")
THINK_AND_RESPOND = replace(THINK, wrapper=("<response>", "</response>"))
GEMMA_THOUGHT = Thinking("<|channel>thought", "<channel|>")
MISTRAL_THINK = Thinking("[THINK]", "[/THINK]")

# gpt-oss writes a series of messages, each with a header that names its channel.
CHANNEL, MESSAGE, END, CONSTRAIN = "<|channel|>", "<|message|>", "<|end|>", "<|constrain|>"
START = "<|start|>assistant"
RECIPIENT = "to=functions."
CHANNELS = Thinking(f"{CHANNEL}analysis{MESSAGE}", END + START)


@dataclass(frozen=True)
class Pairs:
    """Arguments as a list of keys and values, where others have one object."""

    open: str
    before_key: str
    after_key: str
    after_value: str
    between: str
    close: str
    #: Whether a string is written as it is, so that only the schema tells "1" from 1.
    bare_strings: bool = True


_PARAMETERS = Pairs("", " <parameter=", ">\n", "\n</parameter>", "", " </function>")
_KEYS = Pairs("", " <arg_key>", "</arg_key> <arg_value>", "</arg_value>", "", " </tool_call>")
_PYTHON = Pairs("(", "", "=", "", ", ", ")", bare_strings=False)


@dataclass(frozen=True)
class Syntax:
    """Calls are an opener, `start`, the calls with `between` between them, and `end`.

    One call is `before_name`, its name, `after_name`, its arguments and `after_arguments`.
    """

    #: The first is the one that templates write.
    openers: tuple[str, ...]
    before_name: str = ""
    after_name: str = ""
    after_arguments: str = ""
    start: str = ""
    #: None if a reply holds only one call.
    between: str | None = None
    end: str = ""
    #: With neither of these, the arguments are JSON.
    pairs: Pairs | None = None
    #: Stands around each string, which has no escapes. Keys are then bare.
    quote: str = ""
    #: Openers that could as well be part of an answer, and so count only at its start.
    leading: tuple[str, ...] = ()
    #: Text by which to know a template that does not write past calls.
    signs: tuple[str, ...] = ()
    #: What a template says only in its default system message, which a caller's replaces.
    reminder: str = ""
    #: The tags around the tools, for a template that leaves it to the caller to list them.
    listing: tuple[str, ...] = ()
    #: Whether templates take only ids of nine letters and digits.
    short_ids: bool = False
    #: Whether templates mishandle text beside a call. gpt-oss's refuses it if there is reasoning
    #: too. Gemma 4's writes it after the results, and ends the turn that the model must go on with.
    remarks_as_reasoning: bool = False

    @property
    def writable(self) -> bool:
        """Whether `written` knows it. Templates in the other syntaxes write calls themselves."""
        return not (self.quote or (self.pairs and self.pairs.bare_strings) or self is HARMONY)

    def lead(self, name: str) -> str:
        """A reply's first call, as far as its arguments."""
        opener = (self.leading or self.openers)[0]
        return opener + self.start + self.before_name + name + self.after_name

    def written(self, calls: Sequence[tuple[str, Mapping[str, Any]]]) -> list[str]:
        """The syntax's own text, alternating with the calls' names and arguments."""
        parts = [(self.leading or self.openers)[0] + self.start]
        for index, (name, arguments) in enumerate(calls):
            parts[-1] += (self.between or "") * bool(index) + self.before_name
            text = _json(arguments)
            if self.pairs:
                text = f"({', '.join(f'{key}={_json(one)}' for key, one in arguments.items())})"
            parts += name, self.after_name, text, self.after_arguments
        parts[-1] += self.end
        return parts


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


_LIST = Syntax((), '{"name": "', '", "arguments": ', "}", start="[", between=", ", end="]")
_DEEPSEEK = Syntax(
    ("<\uff5ctool▁calls▁begin\uff5c>",),
    "<\uff5ctool▁call▁begin\uff5c>",
    "<\uff5ctool▁sep\uff5c>",
    "<\uff5ctool▁call▁end\uff5c>",
    between=" ",
    end="<\uff5ctool▁calls▁end\uff5c>",
)
_PHI = "<|tool|>", "<|/tool|>"
HARMONY = Syntax(
    (RECIPIENT,), after_name=f"{CHANNEL}commentary json{MESSAGE}", remarks_as_reasoning=True
)
SYNTAXES = {
    "Hermes": Syntax(
        ("<tool_call>",),
        '\n{"name": "',
        '", "arguments": ',
        "}\n</tool_call>",
        between="\n<tool_call>",
        signs=("<tool_call>", "<args-json-object>"),
    ),
    "Qwen3.5": Syntax(
        ("<tool_call>",),
        " <function=",
        ">",
        " </tool_call>",
        between=" <tool_call>",
        pairs=_PARAMETERS,
    ),
    "GLM": Syntax(("<tool_call>",), between=" <tool_call>", pairs=_KEYS),
    "Granite 3": replace(
        _LIST,
        openers=("<|tool_call|>", "<tool_call>"),
        signs=("<|tool_call|>", "JSON list"),
        reminder="You have access to the following tools. If the user's query needs one, "
        "respond with <|tool_call|> and then a JSON list of the calls.",
    ),
    "Phi-4": replace(
        _LIST, openers=("<|tool_call|>",), end="]<|/tool_call|>", signs=_PHI, listing=_PHI
    ),
    "Nemotron 2": replace(_LIST, openers=("<TOOLCALL>",), end="]</TOOLCALL>"),
    "Mistral Nemo": replace(_LIST, openers=("[TOOL_CALLS]",), start=" [", short_ids=True),
    "Mistral": Syntax(("[TOOL_CALLS]",), "", "[ARGS]", between="[TOOL_CALLS]", short_ids=True),
    "Llama 3": Syntax(
        ('<|python_tag|>{"name":', '<|python_tag|>{"type": "function", "name":'),
        ' "',
        '", "parameters": ',
        "}",
        leading=('{"name":', '{"type": "function", "name":'),
    ),
    "Gemma 4": Syntax(
        ("<|tool_call>",),
        "call:",
        "",
        "<tool_call|>",
        between="<|tool_call>",
        quote='<|"|>',
        remarks_as_reasoning=True,
    ),
    "LFM2": Syntax(
        ("<|tool_call_start|>",),
        start="[",
        between=", ",
        end="]<|tool_call_end|>",
        pairs=_PYTHON,
        signs=("List of tools: ",),
    ),
    "DeepSeek V3.1": _DEEPSEEK,
    "DeepSeek V3": replace(
        _DEEPSEEK,
        before_name=f"{_DEEPSEEK.before_name}function{_DEEPSEEK.after_name}",
        after_name="\n```json\n",
        after_arguments=f"\n```{_DEEPSEEK.after_arguments}",
        signs=(_DEEPSEEK.after_name, "```json"),
    ),
    "gpt-oss": HARMONY,
}


def tags_of(*parts: Thinking | Syntax) -> list[str]:
    return list(dict.fromkeys(tag for part in parts for tag in _tags(astuple(part))))


def _tags(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield from TAG.findall(value)
    elif isinstance(value, tuple):
        for item in value:
            yield from _tags(item)


ALL_TAGS = tags_of(THINK_AND_RESPOND, GEMMA_THOUGHT, MISTRAL_THINK, CHANNELS, *SYNTAXES.values())
