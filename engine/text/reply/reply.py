"""One completion's text and events, as its tokens arrive."""

from dataclasses import replace

from ..stops import StoppingText, Stops
from .events import AnswerText, CallOpened, ReasoningText, ReplyEvent
from .form import ReplyForm
from .marks import NOTHING
from .parser import Parser


class Reply:
    """All of the text is the answer. Stop strings end it."""

    def __init__(self, stops: Stops, include_stop: bool) -> None:
        self.answer = StoppingText(stops, include_stop)
        #: It only grows, and nothing in it is taken back. Any thread may read it.
        self.events: list[ReplyEvent] = []
        self.reasoning_tokens = 0
        self._given = 0

    def push(self, token: int, piece: str, may_stop: bool) -> str | None:
        """Takes a token with its text, and returns the stop string that it completed, if any."""
        stop = self.answer.append(piece, token, may_stop=may_stop)
        self._give(len(self.answer.text) if stop else self.answer.settled())
        return stop

    def finish(self, piece: str) -> None:
        """Takes the last of the text, unless a stop string ended it."""
        self.answer.append(piece, may_stop=False)
        self._give(len(self.answer.text))

    def finish_reason(self, reason: str) -> str:
        """The completion's, given why its tokens ended."""
        return reason

    def _give(self, end: int) -> None:
        if end > self._given:
            self.events.append(AnswerText(self.answer.text[self._given : end]))
            self._given = end


class ParsedReply(Reply):
    """It may also hold reasoning and calls. There a stop string counts only if it is a mark."""

    def __init__(
        self,
        stops: Stops,
        include_stop: bool,
        form: ReplyForm,
        *,
        skip_special: bool,
        constrained: bool,
    ) -> None:
        super().__init__(stops, include_stop)
        self._stops, self._marks = stops, form.marks
        self._specials = form.tokenizer.special_ids
        self._parser = Parser(form, constrained)
        skipped = self._specials if skip_special else ()
        self._shown = {ord(NOTHING): ""} | {
            ord(code): "" if id in skipped else form.marks.spellings[id]
            for id, code in form.marks.stand_ins.items()
        }

    def push(self, token: int, piece: str, may_stop: bool) -> str | None:
        parser, was_reasoning = self._parser, self._parser.reasoning
        if spelling := self._marks.spellings.get(token):
            piece = piece.removesuffix(spelling) + self._marks.stand_ins[token]
        elif token in self._specials:
            piece = piece or NOTHING
        stop = self._take(parser.feed(piece), may_stop) or super().push(token, "", may_stop)
        self.reasoning_tokens += was_reasoning or parser.reasoning
        if not stop and may_stop and spelling in self._stops.strings:
            self._give(len(self.answer.text))
            return spelling
        return stop

    def finish(self, piece: str) -> None:
        self._take([*self._parser.feed(piece), *self._parser.finish()], may_stop=False)
        super().finish("")

    def finish_reason(self, reason: str) -> str:
        if reason != "stop":
            return reason
        return "length" if self._parser.calling else "tool_calls" if self._parser.calls else reason

    def _take(self, events: list[ReplyEvent], may_stop: bool) -> str | None:
        for event in events:
            if isinstance(event, AnswerText):
                if stop := super().push(-1, event.text.translate(self._shown), may_stop):
                    return stop
            elif isinstance(event, ReasoningText):
                if text := event.text.translate(self._shown):
                    self.events.append(replace(event, text=text))
            else:
                if isinstance(event, CallOpened):  # no more of the answer can follow
                    self._give(len(self.answer.text))
                self.events.append(event)
        return None
