"""What every protocol's reply can do. A whole answer is built like a stream's first chunk."""

import json
import operator
import uuid
from abc import ABC, abstractmethod
from typing import NamedTuple

from ...engine.text.tokenizer import Tokenizer
from ..call import Call, Json
from ..errors import ApiError
from ..job import Job, News


def encode(data: Json) -> bytes:
    """A value may be a function that gives it. Other threads get their turns in those calls."""
    return json.dumps(data, allow_nan=False, separators=(",", ":"), default=operator.call).encode()


def event(data: Json) -> bytes:
    name = f"event: {data['type']}\n" if "type" in data else ""
    return name.encode() + b"data: " + encode(data) + b"\n\n"


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex


def openai_error(error: ApiError) -> Json:
    kinds = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
    kind = kinds.get(
        error.status, "invalid_request_error" if error.status < 500 else "server_error"
    )
    return {
        "error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}
    }


class Usage(NamedTuple):
    prompt: int
    cached: int
    output: int
    reasoning: int


class Reply(ABC):
    #: The events around its chunks repeat much of the request, and so take time to write.
    repeats = False

    def __init__(self, call: Call, job: Job, tokenizer: Tokenizer, model: str) -> None:
        self._call, self._job, self._tokenizer, self._model = call, job, tokenizer, model
        #: How far each completion has been written.
        self._given: News = {}

    @abstractmethod
    def whole(self, news: News) -> bytes: ...

    def opening(self) -> bytes:
        """What a stream sends before any token."""
        return b""

    @abstractmethod
    def chunks(self, news: News) -> bytes: ...

    def size_of_chunks(self, news: News) -> int:
        """Of the tokens that they list; 0 if they hold only new text, which takes no time."""
        return 0

    def heartbeat(self) -> bytes:
        """For a client that would give up on a silent stream, as during a long prompt."""
        return b""

    @abstractmethod
    def closing(self) -> bytes: ...

    @abstractmethod
    def failure(self, error: ApiError) -> bytes:
        """Ends a stream in place of `closing`."""

    def _used(self) -> Usage:
        firsts = [request.completions[0] for request in self._job.requests]
        return Usage(
            prompt=sum(seq.prompt_length for seq in firsts),
            cached=sum(seq.cached_tokens or 0 for seq in firsts),
            output=sum(progress.tokens for progress in self._given.values()),
            reasoning=sum(progress.reasoning_tokens for progress in self._given.values()),
        )
