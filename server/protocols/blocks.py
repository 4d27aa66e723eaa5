"""What Responses and Messages share: one answer, as blocks of reasoning, text and calls."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

from ...engine.text.tokenizer import Tokenizer
from ..call import Call, Json
from ..job import NOTHING, Job, News
from .parts import Part, parts_between
from .reply import Reply, event


@dataclass(kw_only=True)
class Block(Part):
    index: int
    #: The answer's length ended it.
    cut: bool = False


class Blocks(Reply):
    """A block opens, grows and closes before the next one opens."""

    def __init__(self, call: Call, job: Job, tokenizer: Tokenizer, model: str) -> None:
        super().__init__(call, job, tokenizer, model)
        (self._seq,) = job.completions
        self._blocks: list[Block] = []

    def whole(self, news: News) -> bytes:
        list(self._events(news))
        return self._whole()

    def chunks(self, news: News) -> bytes:
        return b"".join(map(self._event, self._events(news)))

    def _event(self, data: Json) -> bytes:
        return event(data)

    @abstractmethod
    def _whole(self) -> bytes: ...

    @abstractmethod
    def _opened(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def _grew(self, block: Block, text: str) -> Json: ...

    @abstractmethod
    def _closed(self, block: Block) -> list[Json]: ...

    def _parts(self, parts: list[Part]) -> list[Part]:
        """Those that the client is to see."""
        return parts

    def _events(self, news: News) -> Iterator[Json]:
        seq, blocks = self._seq, self._blocks
        before, now = self._given.get(seq, NOTHING), news[seq]
        self._given[seq] = now
        for part in self._parts(parts_between(seq, before, now)):
            if not blocks or part.id or part.kind != blocks[-1].kind:
                yield from self._begin(part)
            blocks[-1].closed = part.closed
            if text := part.text:
                blocks[-1].pieces.append(text)
                yield self._grew(blocks[-1], text)
        if now.finish_reason:
            if not blocks:  # clients read the first without looking
                yield from self._begin(Part("text"))
            blocks[-1].cut = now.finish_reason == "length" and not blocks[-1].closed
            yield from self._closed(blocks[-1])

    def _begin(self, part: Part) -> Iterator[Json]:
        blocks = self._blocks
        if blocks:
            yield from self._closed(blocks[-1])
        blocks.append(Block(part.kind, id=part.id, name=part.name, index=len(blocks)))
        yield from self._opened(blocks[-1])
