"""What completions and chat completions share: a list of choices, and vLLM's additions to it."""

import time
from abc import abstractmethod
from functools import partial
from typing import Any

from ...engine.runtime.request import Completion
from ...engine.text.generation import Generation
from ...engine.text.tokenizer import Tokenizer
from .. import sampling
from ..call import Call, Json, Prompt
from ..errors import ApiError
from ..fields import Fields
from ..job import NOTHING, Job, News, Progress
from ..prepare import token_size
from . import logprobs
from .reply import Reply, encode, event, new_id, openai_error

MAX_N = 128
MAX_SEQUENCES = 1024
MAX_LOGPROBS = 20

_OFF: dict[str, list[Any]] = {
    "tools": [[]],
    "tool_choice": ["none", "auto"],
    "parallel_tool_calls": [True, False],
    "functions": [[]],
    "function_call": ["none", "auto"],
    "modalities": [["text"]],
    "verbosity": ["medium"],
    "suffix": [""],
    "best_of": [1],
    "use_beam_search": [False],
    "stream_options.continuous_usage_stats": [False],
}
_ONLY_THE_PROMPT = Progress(finish_reason="length")
_DONE = b"data: [DONE]\n\n"


def call(
    fields: Fields,
    generation: Generation,
    prompts: list[Prompt],
    top: int | None,
    max_tokens: int | None,
    *,
    open_ended: bool,
    echo: bool = False,
    max_tokens_name: str = "max_tokens",
) -> Call:
    """Takes the fields that both routes have, and refuses the rest."""
    fields.open("stream_options")
    prompt_logprobs = fields.count("prompt_logprobs", 0, MAX_LOGPROBS)
    tops = [n for n in (prompt_logprobs, top if echo else None) if n is not None]
    own = {
        "n": fields.count("n", 1, MAX_N),
        # To score a prompt the engine draws a token, which the reply leaves out.
        "max_tokens": 1 if max_tokens == 0 else max_tokens,
        "stop": fields.take("stop"),
        "logprobs": top,
        "prompt_logprobs": max(tops, default=None),
        "structured_outputs": sampling.constraint(
            fields.take("response_format"), "response_format"
        ),
    }
    call = Call(
        size=fields.size,
        cache_labels=sampling.cache_labels(fields),
        prompts=prompts,
        params=sampling.params(fields, generation, own, open_ended=open_ended),
        stream=fields.take("stream", bool, False),
        max_tokens=max_tokens,
        max_tokens_name=max_tokens_name,
        include_usage=fields.take("stream_options.include_usage", bool, False),
        return_token_ids=fields.take("return_token_ids", bool, False),
        prompt_logprobs=prompt_logprobs,
        echo=echo,
    )
    fields.finish(_OFF)
    if call.stream and prompt_logprobs is not None:
        raise ApiError(400, "prompt_logprobs cannot be streamed", "prompt_logprobs")
    if call.sequences > MAX_SEQUENCES:
        raise ApiError(400, f"the prompts times n must be at most {MAX_SEQUENCES}", "prompt")
    return call


class Choices(Reply):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, call: Call, job: Job, tokenizer: Tokenizer, model: str) -> None:
        super().__init__(call, job, tokenizer, model)
        self._indices = {seq: index for index, seq in enumerate(job.completions)}
        self._head = {
            "id": new_id(self.id_prefix),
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
        call, size = self._call, 0
        if call.params.logprobs is not None or call.return_token_ids or call.echo:
            for seq, now in news.items():
                listed = self._given[seq].tokens if seq in self._given else -seq.prompt_length
                size += (now.tokens - listed) * token_size(call.params.logprobs)
        return size

    def closing(self) -> bytes:
        usage = self._head | {"choices": [], "usage": self._usage}
        return (event(usage) if self._call.include_usage else b"") + _DONE

    def failure(self, error: ApiError) -> bytes:
        return event(openai_error(error)) + _DONE

    @abstractmethod
    def _content(self, seq: Completion, before: Progress, now: Progress, first: bool) -> Json:
        """The fields of a choice that the routes do not share."""

    def _streamed(self, seq: Completion, now: Progress) -> list[Json]:
        return [self._choice(seq, now)]

    def _extras(self) -> Json:
        return {}

    def _choice(self, seq: Completion, now: Progress) -> Json:
        first, before = seq not in self._given, self._given.get(seq, NOTHING)
        self._given[seq] = now = _ONLY_THE_PROMPT if self._call.max_tokens == 0 else now
        choice = {
            "index": self._indices[seq],
            **self._content(seq, before, now, first),
            "finish_reason": now.finish_reason,
            "stop_reason": seq.stop_reason if now.finish_reason == "stop" else None,
        }
        wanted = self._call.return_token_ids
        return choice | ({"token_ids": tokens_between(seq, before, now)} if wanted else {})

    def _about_prompt(self, seq: Completion) -> Json:
        """The fields that vLLM adds on request."""
        fields: Json = {}
        ids = seq.request.prompt.token_ids
        if self._call.return_token_ids:
            fields["prompt_token_ids"] = ids
        if (top := self._call.prompt_logprobs) is not None:
            fields["prompt_logprobs"] = logprobs.by_token_id(ids, prompt_entries(seq), top)
        return fields

    def _usage(self) -> Json:
        used = self._used()
        return {
            "prompt_tokens": used.prompt,
            "completion_tokens": used.output,
            "total_tokens": used.prompt + used.output,
            "prompt_tokens_details": {"cached_tokens": used.cached},
            "completion_tokens_details": {"reasoning_tokens": used.reasoning},
        }


def tokens_between(seq: Completion, before: Progress, now: Progress) -> list[int]:
    return seq.tokens[seq.prompt_length + before.tokens : seq.prompt_length + now.tokens]


def prompt_entries(seq: Completion) -> list[logprobs.Entry | None]:
    """Whole by the time that any completion has a token, as the first is scheduled first."""
    return seq.request.completions[0].prompt_logprobs or []
