"""What a reply is made of, in the order in which it arrives."""

from collections.abc import Iterable
from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class ReasoningText:
    text: str


@dataclass(frozen=True, slots=True)
class AnswerText:
    text: str


@dataclass(frozen=True, slots=True)
class CallOpened:
    #: A reply counts its calls from 0. Each is closed before the next is opened.
    index: int
    name: str
    id: str = field(default="", compare=False)


@dataclass(frozen=True, slots=True)
class CallArguments:
    """A call's fragments join to a JSON object."""

    index: int
    text: str


@dataclass(frozen=True, slots=True)
class CallClosed:
    """The arguments are whole. A call that was cut off lacks this."""

    index: int


ReplyEvent = ReasoningText | AnswerText | CallOpened | CallArguments | CallClosed


@dataclass(frozen=True)
class ToolCall:
    name: str
    #: A JSON object.
    arguments: str
    id: str = field(default="", compare=False)


def reasoning_in(events: Iterable[ReplyEvent]) -> str | None:
    return "".join(one.text for one in events if isinstance(one, ReasoningText)) or None


def calls_in(events: Iterable[ReplyEvent]) -> list[ToolCall]:
    """Only the whole ones."""
    calls: list[ToolCall] = []
    fragments: list[str] = []
    for event in events:
        if isinstance(event, CallOpened):
            opened, fragments = event, []
        elif isinstance(event, CallArguments):
            fragments.append(event.text)
        elif isinstance(event, CallClosed):
            calls.append(ToolCall(opened.name, "".join(fragments), opened.id))
    return calls
