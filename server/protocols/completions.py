"""OpenAI's /v1/completions."""

from functools import cached_property
from itertools import accumulate

from ...engine.runtime.request import Completion, Request
from ...engine.text.detokenizer import pieces
from ...engine.text.generation import Generation
from ..call import Call, Json
from ..errors import ApiError
from ..fields import Fields
from ..job import Progress
from . import choices, logprobs
from .parts import parts_between


def read(fields: Fields, generation: Generation) -> Call:
    prompt = fields.take("prompt")
    several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    prompts = prompt if several else [prompt]
    if not all(isinstance(one, str | list) for one in prompts):
        message = "prompt must be a string, a list of token ids, or a list of either"
        raise ApiError(400, message, "prompt")
    echo, top = fields.take("echo", bool, False), fields.count("logprobs", 0, choices.MAX_LOGPROBS)
    max_tokens = fields.count("max_tokens", 0 if echo else 1)
    return choices.call(fields, generation, prompts, top, max_tokens, open_ended=False, echo=echo)


class Reply(choices.Choices):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def _content(self, seq: Completion, before: Progress, now: Progress, first: bool) -> Json:
        (echo, starts), echoes = self._echo(seq.request), first and self._call.echo
        text = "".join(part.text for part in parts_between(seq, before, now))
        content: Json = {"text": echo * echoes + text, "logprobs": None}
        if (top := seq.params.logprobs) is not None:
            tokens, new = choices.tokens_between(seq, before, now), slice(before.tokens, now.tokens)
            offsets = [len(echo) + at for at in seq.text_offsets[new]]
            entries: list[logprobs.Entry | None] = [*seq.logprobs[new]]
            if echoes:
                prompt = seq.request.prompt.token_ids
                tokens, entries = prompt + tokens, choices.prompt_entries(seq) + entries
                offsets = starts + offsets
            content["logprobs"] = logprobs.for_completion(
                self._tokenizer, tokens, entries, offsets, top
            )
        return content | (self._about_prompt(seq) if first else {})

    @cached_property
    def _echoes(self) -> dict[Request, tuple[str, list[int]]]:
        return {}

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
