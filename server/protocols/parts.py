"""A reply's events, joined into as few parts as they can be."""

from dataclasses import dataclass, field
from typing import Literal

from ...engine.runtime.request import Completion
from ...engine.text.reply.events import AnswerText, CallClosed, CallOpened, ReasoningText
from ..job import Progress

Kind = Literal["reasoning", "text", "call"]

_KINDS: dict[type, Kind] = {ReasoningText: "reasoning", AnswerText: "text"}


@dataclass
class Part:
    kind: Kind
    pieces: list[str] = field(default_factory=list)
    #: Only the part in which a call opens has these.
    id: str = ""
    name: str = ""
    #: Its call's arguments are whole.
    closed: bool = False

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def is_open_call(self) -> bool:
        return self.kind == "call" and not self.closed


def parts_between(seq: Completion, before: Progress, now: Progress) -> list[Part]:
    """A call that has both opened and been cut off between them is left out."""
    parts: list[Part] = []
    for event in seq.events[before.events : now.events]:
        if isinstance(event, CallOpened):
            parts.append(Part("call", id=event.id, name=event.name))
            continue
        kind = _KINDS.get(type(event), "call")
        if not parts or parts[-1].kind != kind:
            parts.append(Part(kind))
        if isinstance(event, CallClosed):
            parts[-1].closed = True
        else:
            parts[-1].pieces.append(event.text)
    return [part for part in parts if not (now.finish_reason and part.id and part.is_open_call)]
