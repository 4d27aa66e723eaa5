"""One completion's text, piece by piece."""

from collections.abc import Generator, Iterator

from .engine import Engine
from .outputs import RequestOutput
from .request import Request


class Stream(Iterator[str]):
    """Pieces that join to the completion's text. Closing or dropping it frees its pages."""

    def __init__(self, engine: Engine, request: Request) -> None:
        if len(request.completions) > 1:
            raise ValueError(f"n must be 1 in a stream, not {len(request.completions)}")
        self._request = request
        self._pieces = _pieces(engine, request)

    def __next__(self) -> str:
        return next(self._pieces)

    def close(self) -> None:
        self._pieces.close()

    @property
    def output(self) -> RequestOutput:
        """The request so far, as `LLM.generate` would return it."""
        return self._request.output()


def step_for(engine: Engine, request: Request) -> None:
    engine.step()
    if request.lost:
        raise RuntimeError("this request was dropped when another call on the LLM was cut short")


def _pieces(engine: Engine, request: Request) -> Generator[str, None, None]:
    completion, given, finished = request.completions[0], 0, False
    try:
        engine.add([request])
        while not finished:
            step_for(engine, request)
            with engine.paused():
                finished, text = request.finished, completion.text.text
                end = len(text) if finished else completion.text.settled()
            if end > given:
                yield text[given:end]
                given = end
    finally:
        engine.abort([request])
