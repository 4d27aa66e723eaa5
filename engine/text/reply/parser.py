"""Splits a reply into reasoning, answer and calls, whether it comes whole or in pieces."""

import re
import secrets
from collections.abc import Sequence
from dataclasses import astuple, replace
from functools import partial

from ..tools import NAME
from . import syntaxes
from .arguments import read_pairs, read_value
from .events import AnswerText, CallArguments, CallClosed, CallOpened, ReasoningText, ReplyEvent
from .form import ReplyForm
from .marks import NOTHING
from .reader import Reader, Reading, Write
from .syntaxes import Pairs, Syntax


class Parser:
    """It takes text in which marks have their stand-ins, and leaves stray ones in what it gives.

    Whitespace beside a tag is dropped, except from a `constrained` answer.
    """

    def __init__(self, form: ReplyForm, constrained: bool = False) -> None:
        self._form, self._coded, self._constrained = form, form.marks.coded, constrained
        self._reader = Reader()
        self._events: list[ReplyEvent] = []
        self.reasoning = form.place == "reasoning"
        #: Whether a call has begun and is not yet whole.
        self.calling = False
        self.calls = 0
        self._steps = self._messages() if form.channels else self._tagged()

    def feed(self, text: str) -> list[ReplyEvent]:
        self._reader.unread.extend(text)
        next(self._steps)
        events, self._events = self._events, []
        return events

    def finish(self) -> list[ReplyEvent]:
        """Gives up what was held back in case it began a tag. It may end with `NOTHING`."""
        return [] if self.calling or self.calls else self.feed(NOTHING)

    def _tagged(self) -> Reading[None]:
        form, reader, coded = self._form, self._reader, self._coded
        thinking, reasoned = form.thinking, form.place == "reasoned"
        syntax = form.syntax if form.parameters else None
        if thinking and (form.place == "start" or (reasoned and not self._constrained)):
            opens = [coded(thinking.open)]
            self.reasoning = yield from reader.accept(opens, after_space=not self._constrained)
        if thinking and self.reasoning:
            yield from self._reason([coded(thinking.close)])
            reasoned = True
        wrapper = [*map(coded, thinking.wrapper)] if thinking and not self._constrained else []
        if (yield from reader.accept(wrapper[:1])) or (reasoned and not self._constrained):
            yield from reader.run(str.isspace)
        if not (syntax and (yield from reader.accept(form.leading_openers(self._constrained)))):
            openers = [*map(coded, syntax.openers)] if syntax else []
            if self._constrained:  # any text may be part of such an answer
                if not (yield from reader.accept(openers, after_space=False)):
                    yield from reader.until([], self._answer)
            else:
                ends = openers + wrapper[1:]
                write = _Trimmed(self._answer) if ends else self._answer
                while (yield from reader.until(ends, write)) not in openers:
                    pass
        assert syntax
        yield from self._calls(syntax)

    def _calls(self, syntax: Syntax) -> Reading[None]:
        reader, coded = self._reader, self._coded
        self.calling = True
        yield from reader.skip(coded(syntax.start + syntax.before_name))
        while True:
            name = yield from reader.run(NAME.match)
            yield from reader.skip(coded(syntax.after_name))
            yield from self._call(name, syntax)
            between = (syntax.between or "") + syntax.before_name
            yield from reader.skip(coded(syntax.after_arguments + between))
            self.calling = True
            yield from reader.run(str.isspace)

    def _messages(self) -> Reading[None]:
        reader, coded, form = self._reader, self._coded, self._form
        ends = [coded(syntaxes.END), coded(syntaxes.START)]
        if form.place == "reasoning":
            yield from self._reason(ends)
        elif form.place == "answer":
            yield from reader.until(ends, self._answer)
        while True:
            characters: list[str] = []
            tags = [coded(syntaxes.MESSAGE), *[syntaxes.RECIPIENT] * bool(form.syntax)]
            if (yield from reader.until(tags, characters.append)) == syntaxes.RECIPIENT:
                self.calling = True
                name = yield from reader.run(NAME.match)
                yield from reader.skip(tags[0])
                yield from self._call(name, syntaxes.HARMONY)
            elif re.search("analysis|to=", "".join(characters)):
                yield from self._reason(ends)
            else:
                yield from reader.until([] if self._constrained else ends, self._answer)

    def _reason(self, ends: Sequence[str]) -> Reading[None]:
        self.reasoning = True
        if self._form.place != "reasoning" or not self._form.continued:
            yield from self._reader.run(str.isspace)
        yield from self._reader.until(ends, _Trimmed(lambda one: self._add(ReasoningText(one))))
        self.reasoning = False

    def _answer(self, text: str) -> None:
        self._add(AnswerText(text))

    def _call(self, name: str, syntax: Syntax) -> Reading[None]:
        index = self.calls
        self._events.append(CallOpened(index, name, f"call_{secrets.token_hex(12)}"))

        def write(text: str) -> None:
            self._add(CallArguments(index, text))

        if syntax.pairs:
            *strings, bare = astuple(syntax.pairs)
            pairs = Pairs(*map(self._coded, strings), bare_strings=bare)  # type: ignore[misc,arg-type]
            typing = partial(self._form.bare_values.typing, name)
            yield from read_pairs(self._reader, write, pairs, typing)
        else:
            yield from read_value(self._reader, write, self._coded(syntax.quote))
        self._events.append(CallClosed(index))
        self.calls, self.calling = index + 1, False

    def _add(self, event: ReasoningText | AnswerText | CallArguments) -> None:
        last = self._events[-1] if self._events else None
        if isinstance(last, type(event)):
            self._events[-1] = replace(event, text=last.text + event.text)
        else:
            self._events.append(event)


class _Trimmed:
    """Writes whitespace only once something else has followed it."""

    def __init__(self, write: Write) -> None:
        self._write = write
        self._spaces: list[str] = []

    def __call__(self, character: str) -> None:
        self._spaces.append(character)
        if not character.isspace():
            self._write("".join(self._spaces))
            self._spaces.clear()
