"""What a prompt says of the reply to it."""

from collections.abc import Iterator
from dataclasses import astuple, dataclass, field
from functools import cached_property
from typing import Any, Literal

from ..tokenizer import Tokenizer
from ..tools import Tools
from . import syntaxes
from .marks import Marks
from .syntaxes import Syntax, Thinking

#: Where the prompt leaves off: before any reasoning, in it, just after it, or in the answer.
Place = Literal["start", "reasoning", "reasoned", "answer"]


@dataclass(frozen=True)
class ReplyForm:
    tokenizer: Tokenizer = field(repr=False)
    thinking: Thinking | None
    place: Place
    #: Whether the reply carries on a text of the caller's.
    continued: bool = False
    #: Both or neither.
    syntax: Syntax | None = None
    tools: Tools | None = None

    @property
    def channels(self) -> bool:
        return self.thinking is syntaxes.CHANNELS

    @cached_property
    def marks(self) -> Marks:
        parts = [astuple(part) for part in (self.thinking, self.syntax) if part]
        strings = _strings((*parts, syntaxes.CONSTRAIN * self.channels))
        return Marks(self.tokenizer, " ".join(strings))

    def leading_openers(self, constrained: bool) -> tuple[str, ...]:
        """A constrained answer may begin as they do, so there a call needs one of the others."""
        if not (self.syntax and self.tools) or self.place == "answer":
            return ()
        return self.syntax.leading if self.tools.required or not constrained else ()


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from _strings(item)
