"""One completion's reply, piece by piece."""

from collections.abc import Generator, Iterator

from ..text.reply.events import AnswerText, ReplyEvent
from .engine import Engine
from .outputs import RequestOutput
from .request import Request


class Stream(Iterator[str]):
    """Pieces that join to the completion's text. Closing or dropping it frees its pages."""

    def __init__(self, engine: Engine, request: Request) -> None:
        if len(request.completions) > 1:
            raise ValueError(f"n must be 1 in a stream, not {len(request.completions)}")
        self._request = request
        self._events = _events(engine, request)

    def __next__(self) -> str:
        return next(event.text for event in self._events if isinstance(event, AnswerText))

    def events(self) -> Iterator[ReplyEvent]:
        """Iterate over this instead, to get the reasoning and the tool calls as well."""
        return self._events

    def close(self) -> None:
        self._events.close()

    @property
    def output(self) -> RequestOutput:
        """The request so far, as `LLM.generate` would return it."""
        return self._request.output()


def step_for(engine: Engine, request: Request) -> None:
    engine.step()
    if request.lost:
        raise RuntimeError("this request was dropped when another call on the LLM was cut short")


def _events(engine: Engine, request: Request) -> Generator[ReplyEvent, None, None]:
    completion, given, finished = request.completions[0], 0, False
    try:
        engine.add([request])
        while not finished:
            step_for(engine, request)
            with engine.paused():
                finished, events = request.finished, completion.events[given:]
            yield from events
            given += len(events)
    finally:
        engine.abort([request])
