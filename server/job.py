"""One call's sequences, as the event loop sees them while the engine's thread changes them."""

import asyncio
import copy
from contextlib import suppress
from dataclasses import dataclass

from ..engine.runtime.request import Completion, Request
from .errors import ApiError


@dataclass(frozen=True)
class Progress:
    """How far a completion had got. Its lists only grow, so they can be read up to this point."""

    tokens: int = 0
    events: int = 0
    reasoning_tokens: int = 0
    finish_reason: str | None = None

    @classmethod
    def of(cls, seq: Completion) -> "Progress":
        tokens = len(seq.tokens) - seq.prompt_length
        return cls(tokens, len(seq.events), seq.reasoning_tokens, seq.finish_reason)


NOTHING = Progress()

News = dict[Completion, Progress]


class Job:
    """Its methods are the event loop's. For a slow reader, each report replaces the one before."""

    def __init__(self, requests: list[Request], client: str, *, stream: bool) -> None:
        self.requests, self.client, self.stream = requests, client, stream
        self.completions = [seq for request in requests for seq in request.completions]
        self.unfinished = len(self.completions)
        self._news: News = {}
        self._error: ApiError | None = None
        self._changed = asyncio.Event()

    def report(self, seq: Completion, progress: Progress) -> None:
        if progress.finish_reason == "error":
            self.fail(_no_token(seq))
        self._news[seq] = progress
        self._changed.set()

    def fail(self, error: ApiError) -> None:
        self._error = self._error or error
        self._changed.set()

    async def news(self, patience: float | None = None) -> News:
        """Waits for some, or for so many seconds. Call it only while a completion is unfinished."""
        with suppress(TimeoutError):
            async with asyncio.timeout(patience):
                await self._changed.wait()
        self._changed.clear()
        if self._error:
            raise copy.copy(self._error)  # jobs share it, and it would keep all their frames
        news, self._news = self._news, {}
        self.unfinished -= sum(progress.finish_reason is not None for progress in news.values())
        return news


def _no_token(seq: Completion) -> ApiError:
    if seq.request.grammar:
        cause = "the format or the tools allowed none, or were too costly to follow"
        return ApiError(400, f"no token could be chosen: {cause}, or the logits were NaN")
    if seq.params.allowed_token_ids or seq.params.bad_words or seq.params.min_tokens:
        cause = "allowed_token_ids, bad_words and min_tokens ruled out every token"
        return ApiError(400, f"no token could be chosen: {cause}, or the logits were NaN")
    return ApiError(500, "no token could be chosen: the model's logits were NaN")
