"""What a prompt says of the reply to it."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from ..tokenizer import Tokenizer
from ..tools import Tools
from . import syntaxes
from .bare_values import BareValues
from .marks import Marks
from .schemas import Parameters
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
        tags = syntaxes.tags_of(*(part for part in (self.thinking, self.syntax) if part))
        return Marks(self.tokenizer, tags + [syntaxes.CONSTRAIN] * self.channels)

    @cached_property
    def parameters(self) -> dict[str, Parameters]:
        """Of each tool that may be called."""
        allowed = self.tools.allowed if self.tools else {}
        return {name: Parameters(tool) for name, tool in allowed.items()}

    @cached_property
    def bare_values(self) -> BareValues:
        bare = self.syntax and self.syntax.pairs and self.syntax.pairs.bare_strings
        return BareValues(self.parameters if bare else {})

    def constrains(self, constraint: object) -> bool:
        """Whether a request's constraint has an answer to hold."""
        return bool(constraint) and not (self.tools and self.tools.required)

    def leading_openers(self, constrained: bool) -> tuple[str, ...]:
        """A constrained answer may begin as they do, so there a call needs one of the others."""
        return self.syntax.leading if self.syntax and not constrained else ()
