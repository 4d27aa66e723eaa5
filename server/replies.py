"""A job's progress as OpenAI's JSON. A whole answer is built like a stream's first chunk."""

import json
import operator
import time
import uuid
from abc import ABC, abstractmethod
from functools import partial
from itertools import accumulate
from typing import Any

from ..engine.runtime.request import Completion, Request
from ..engine.text.detokenizer import pieces
from ..engine.text.tokenizer import Tokenizer
from . import logprobs
from .fields import Call
from .job import Job, News, Progress
from .prepare import token_size

Json = dict[str, Any]

_NOTHING = Progress(0, "", None)
_ONLY_THE_PROMPT = Progress(0, "", "length")


def encode(data: Json) -> bytes:
    """A value may be a function that gives it. Other threads get their turns in those calls."""
    return json.dumps(data, allow_nan=False, separators=(",", ":"), default=operator.call).encode()


def event(data: Json) -> bytes:
    return b"data: " + encode(data) + b"\n\n"


class Reply(ABC):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, call: Call, job: Job, tokenizer: Tokenizer, model: str) -> None:
        self._call, self._job, self._tokenizer = call, job, tokenizer
        self._indices = {seq: index for index, seq in enumerate(job.completions)}
        self._given: News = {}
        self._echoes: dict[Request, tuple[str, list[int]]] = {}
        self._head = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": self.chunk_object if call.stream else self.whole_object,
            "created": int(time.time()),
            "model": model,
        }

    def whole(self, news: News) -> bytes:
        choices = [partial(self._choice, seq, news[seq]) for seq in self._job.completions]
        return encode(self._head | {"choices": choices, "usage": self._usage} | self._extras())

    def chunks(self, news: News) -> bytes:
        head = self._head | ({"usage": None} if self._call.include_usage else {})
        choices = (choice for seq, now in news.items() for choice in self._streamed(seq, now))
        return b"".join(event(head | {"choices": [one]} | self._extras()) for one in choices)

    def size_of_chunks(self, news: News) -> int:
        """Of the tokens that they list; 0 if they hold only new text, which takes no time."""
        call, size = self._call, 0
        if call.params.logprobs is not None or call.return_token_ids or call.echo:
            for seq, now in news.items():
                listed = self._given[seq].tokens if seq in self._given else -seq.prompt_length
                size += (now.tokens - listed) * token_size(call.params.logprobs)
        return size

    def usage_chunk(self) -> bytes:
        wanted = self._call.include_usage
        return event(self._head | {"choices": [], "usage": self._usage()}) if wanted else b""

    @abstractmethod
    def _content(self, seq: Completion, text: str, new: slice, first: bool) -> Json:
        """The fields of a choice that the routes do not share. `new` cuts the generated tokens."""

    def _streamed(self, seq: Completion, now: Progress) -> list[Json]:
        return [self._choice(seq, now)]

    def _extras(self) -> Json:
        return {}

    def _choice(self, seq: Completion, now: Progress) -> Json:
        first, before = seq not in self._given, self._given.get(seq, _NOTHING)
        self._given[seq] = now = _ONLY_THE_PROMPT if self._call.max_tokens == 0 else now
        new = slice(before.tokens, now.tokens)
        choice = {
            "index": self._indices[seq],
            **self._content(seq, now.text[len(before.text) :], new, first),
            "finish_reason": now.finish_reason,
            "stop_reason": seq.stop_reason if now.finish_reason == "stop" else None,
        }
        return choice | ({"token_ids": _tokens(seq, new)} if self._call.return_token_ids else {})

    def _about_prompt(self, seq: Completion) -> Json:
        """The fields that vLLM adds on request."""
        fields: Json = {}
        ids = seq.request.prompt.token_ids
        if self._call.return_token_ids:
            fields["prompt_token_ids"] = ids
        if (top := self._call.prompt_logprobs) is not None:
            fields["prompt_logprobs"] = logprobs.by_token_id(ids, _prompt_entries(seq), top)
        return fields

    def _usage(self) -> Json:
        firsts = [request.completions[0] for request in self._job.requests]
        prompt = sum(seq.prompt_length for seq in firsts)
        generated = sum(progress.tokens for progress in self._given.values())
        return {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": sum(s.cached_tokens or 0 for s in firsts)},
        }


class CompletionReply(Reply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def _content(self, seq: Completion, text: str, new: slice, first: bool) -> Json:
        (echo, starts), echoes = self._echo(seq.request), first and self._call.echo
        content: Json = {"text": echo * echoes + text, "logprobs": None}
        if (top := seq.params.logprobs) is not None:
            tokens, offsets = _tokens(seq, new), [len(echo) + at for at in seq.text_offsets[new]]
            entries: list[logprobs.Entry | None] = [*seq.logprobs[new]]
            if echoes:
                prompt = seq.request.prompt.token_ids
                tokens, entries = prompt + tokens, _prompt_entries(seq) + entries
                offsets = starts + offsets
            content["logprobs"] = logprobs.for_completion(
                self._tokenizer, tokens, entries, offsets, top
            )
        return content | (self._about_prompt(seq) if first else {})

    def _echo(self, request: Request) -> tuple[str, list[int]]:
        """The prompt's text if it was asked for, and with logprobs where its tokens start."""
        if self._call.echo and request not in self._echoes:
            if (text := request.prompt.text) is None:
                each = pieces(self._tokenizer, request.prompt.token_ids)
                self._echoes[request] = "".join(each), [0, *accumulate(map(len, each[:-1]))]
            else:
                scored = request.params.logprobs is not None
                self._echoes[request] = text, self._tokenizer.offsets(text) if scored else []
        return self._echoes.get(request, ("", []))


class ChatReply(Reply):
    id_prefix = "chatcmpl"
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"
    _opened = False

    def _content(self, seq: Completion, text: str, new: slice, first: bool) -> Json:
        message = ({"role": "assistant"} if first else {}) | {"content": text}
        scores = None
        if (top := seq.params.logprobs) is not None and new.stop:
            scores = logprobs.for_chat(self._tokenizer, _tokens(seq, new), seq.logprobs[new], top)
        return {"delta" if self._call.stream else "message": message, "logprobs": scores}

    def _streamed(self, seq: Completion, now: Progress) -> list[Json]:
        # The role comes alone: the openai client counts a first chunk's logprobs twice.
        opening = [] if seq in self._given else [self._choice(seq, _NOTHING)]
        return [*opening, self._choice(seq, now)]

    def _extras(self) -> Json:
        opened, self._opened = self._opened, True
        return {} if opened else self._about_prompt(self._job.completions[0])


def _tokens(seq: Completion, new: slice) -> list[int]:
    return seq.tokens[seq.prompt_length + new.start : seq.prompt_length + new.stop]


def _prompt_entries(seq: Completion) -> list[logprobs.Entry | None]:
    """Whole by the time that any completion has a token, as the first is scheduled first."""
    return seq.request.completions[0].prompt_logprobs or []
