"""A request and its completions: what each new token does to them, and when they end."""

import functools
import logging
import time
from dataclasses import replace

from ...reference.ops.sample import Logprob
from ...reference.sampling.sample_row import SampleRow
from ...reference.sampling.sampling_params import SamplingParams
from ..cache.sequences import Sequence
from ..text.detokenizer import Detokenizer
from ..text.matcher import Matcher
from ..text.prompts import EncodedPrompt, PromptEncoder
from ..text.reply.events import calls_in, reasoning_in
from ..text.reply.reply import ParsedReply, Reply
from ..text.reply.rules import reply_grammar
from ..text.stops import Stops
from .guesses import Guess, Guesser
from .outputs import CompletionOutput, RequestMetrics, RequestOutput

_logger = logging.getLogger("verikern")


class Request:
    def __init__(
        self,
        prompt: EncodedPrompt,
        params: SamplingParams,
        encoder: PromptEncoder,
        number: int,
        cache_scope: bytes,
    ) -> None:
        tokenizer = encoder.tokenizer
        if not isinstance(params, SamplingParams):
            raise ValueError(f"params must be SamplingParams, not {type(params).__name__}")
        if params.stop:
            tokenizer.require()
        self.prompt, self.params, self._number = prompt, params, number
        self.cache_scope = cache_scope
        self.metrics = RequestMetrics(time.monotonic())
        #: Set when the engine had to drop it.
        self.lost = False
        skipped = tokenizer.specials if params.stop and params.skip_special_tokens else {}
        self.stops = Stops(params.stop or (), skipped)
        self.stop_token_ids = frozenset(params.stop_token_ids or ())
        bad_word_ids = [ids for word in params.bad_words or () for ids in tokenizer.spellings(word)]
        eos_token_ids = tuple(encoder.generation.eos_token_ids)
        #: The tokens that end a completion. A grammar allows them wherever it may end.
        self.ends = self.stop_token_ids.union(() if params.ignore_eos else eos_token_ids)
        constraint = params.structured_outputs
        self.grammar = reply_grammar(
            encoder.grammars, prompt.form, constraint, eos_token_ids, cache_scope
        )
        # A row needs the prompt only as the set of tokens that the penalty applies to.
        repeated = tuple(set(prompt.token_ids)) if params.repetition_penalty != 1 else ()
        self.completions: list[Completion] = []
        seed = None
        for index in range(params.n):
            row = SampleRow(
                params,
                encoder.vocab_size,
                repeated,
                index=index,
                seed=seed,
                eos_token_ids=eos_token_ids,
                bad_word_ids=bad_word_ids,
            )
            seed = row.seed
            self.completions.append(Completion(self, index, row, encoder))

    @property
    def finished(self) -> bool:
        # The last are scheduled last, so this seldom has to look further.
        return all(completion.finish_reason for completion in reversed(self.completions))

    def output(self) -> RequestOutput:
        first = self.completions[0]
        return RequestOutput(
            prompt=self.prompt.text,
            prompt_token_ids=self.prompt.token_ids,
            prompt_logprobs=first.prompt_logprobs,
            outputs=[completion.output() for completion in self.completions],
            finished=self.finished,
            num_cached_tokens=first.cached_tokens or 0,
            metrics=replace(self.metrics),
            request_id=str(self._number),
        )


class Completion(Sequence):
    def __init__(
        self, request: Request, index: int, row: SampleRow, encoder: PromptEncoder
    ) -> None:
        super().__init__(request.prompt.token_ids, request.cache_scope)
        params, max_model_len = request.params, encoder.max_model_len
        self.request, self.index, self.params, self.row = request, index, params, row
        #: While it is set, the engine masks each draw with it.
        self.matcher = Matcher(request.grammar, request.ends) if request.grammar else None
        self._guesser: Guesser | None = None
        self.cached_tokens: int | None = None
        self.finish_reason: str | None = None
        self.stop_reason: str | int | None = None
        #: Readings of `time.monotonic`. The first is taken only while statistics are gathered.
        self.start_time: float | None = None
        self.first_token_time: float | None = None
        self.last_token_time: float | None = None
        self.reply = _reply(request)
        #: The answer, and the reply's events. Any thread may read those that are already there.
        self.text, self.events = self.reply.answer, self.reply.events
        #: The first completion gathers them for the request.
        self.prompt_logprobs: list[dict[int, Logprob] | None] | None = None
        if index == 0 and params.prompt_logprobs is not None:
            self.prompt_logprobs = [None]
        self.logprobs: list[dict[int, Logprob]] = []
        #: For each token with logprobs, where its text starts.
        self.text_offsets: list[int] = []
        self._tokenizer, self._ends = encoder.tokenizer, encoder.generation.eos_token_ids
        self.max_length = min(
            max_model_len, len(self.tokens) + (params.max_tokens or max_model_len)
        )

    @property
    def reasoning_tokens(self) -> int:
        return self.reply.reasoning_tokens

    @property
    def unscored(self) -> range:
        """The positions whose logits are still needed for prompt_logprobs."""
        if self.prompt_logprobs is None:
            return range(0)
        return range(len(self.prompt_logprobs) - 1, self.prompt_length - 1)

    @property
    def reusable(self) -> int:
        return self.unscored[0] if self.unscored else super().reusable

    @property
    def needs_every_row(self) -> bool:
        return bool(self.unscored or self.drafts)

    @property
    def decoding(self) -> bool:
        """Whether it has only the token that it drew last to compute."""
        return self.prompt_length <= self.computed == len(self.tokens) - 1

    def guess(self, most: int, least_match: int) -> list[Guess]:
        most = min(most, self.max_length - len(self.tokens) - 1)  # the last is never computed
        forced = self.matcher.forced(most, self._tokenizer.token_bytes) if self.matcher else ()
        self._guesser = self._guesser or Guesser(self.tokens)
        return self._guesser.guess(most, least_match, forced)

    def let_go(self) -> None:
        """Of what only its steps needed. That is large, and the request may live on."""
        self.matcher = self.row.mask = self._guesser = None

    def add_prompt_logprobs(self, entries: list[dict[int, Logprob]]) -> None:
        assert self.prompt_logprobs is not None
        self.prompt_logprobs += map(self._with_text, entries)

    def accept(self, token: int, logprobs: dict[int, Logprob] | None) -> None:
        params, metrics = self.params, self.request.metrics
        if token < 0:
            self._end_without_a_token()
            return
        self.last_token_time = metrics.last_token_time = now = time.monotonic()
        self.first_token_time = self.first_token_time or now
        metrics.first_token_time = metrics.first_token_time or now
        self.tokens.append(token)
        self.row.append(token)
        if logprobs is not None:
            self.logprobs.append(self._with_text(logprobs))
            self.text_offsets.append(len(self.text.text))
        is_eos = token in self._ends and not params.ignore_eos
        is_stop = is_eos or token in self.request.stop_token_ids
        if params.detokenize and (params.include_stop_str_in_output or not is_stop):
            may_stop = len(self.tokens) - self.prompt_length > params.min_tokens
            if stop := self.reply.push(token, self._detokenizer.push(token), may_stop):
                self.stop_reason, self.finish_reason = stop, self.reply.finish_reason("stop")
                return
        if self.matcher and not is_stop:
            self.matcher.advance(token)
        if is_stop:
            self.stop_reason = None if is_eos else token
            self._finish("stop")
        elif self.matcher and self.matcher.finished:
            self._finish("stop")
        elif len(self.tokens) >= self.max_length:
            self._finish("length")

    def output(self) -> CompletionOutput:
        tokens, asked = self.tokens[self.prompt_length :], self.params.logprobs is not None
        total = sum(entry[t].logprob for t, entry in zip(tokens, self.logprobs, strict=False))
        return CompletionOutput(
            index=self.index,
            text=self.text.text,
            token_ids=tokens,
            logprobs=list(self.logprobs) if asked else None,
            cumulative_logprob=float(total) if asked else None,
            finish_reason=self.finish_reason,
            stop_reason=self.stop_reason,
            reasoning=reasoning_in(self.events),
            tool_calls=calls_in(self.events),
        )

    @functools.cached_property
    def _detokenizer(self) -> Detokenizer:
        skip = self.params.skip_special_tokens
        prompt = self.request.prompt
        before = prompt.token_ids if prompt.continued else ()
        exact = self.params.structured_outputs is not None
        return Detokenizer(self._tokenizer, before, skip, exact)

    def _end_without_a_token(self) -> None:
        if self.matcher and self.matcher.finished:
            self._finish("stop")
            return
        why = self.matcher and self.matcher.error
        _logger.warning(
            "A request failed: %s.", why or "its logits were NaN, or every token was ruled out"
        )
        self._finish("error")

    def _finish(self, reason: str) -> None:
        if self.params.detokenize:
            self.reply.finish(self._detokenizer.flush())
        self.finish_reason = self.reply.finish_reason(reason)

    def _with_text(self, entry: dict[int, Logprob]) -> dict[int, Logprob]:
        if self.params.detokenize and self._tokenizer.exists:
            for token, logprob in entry.items():
                logprob.decoded_token = self._tokenizer.token_text(token)
        return entry


def _reply(request: Request) -> Reply:
    params, form = request.params, request.prompt.form
    if form is None:
        return Reply(request.stops, params.include_stop_str_in_output)
    return ParsedReply(
        request.stops,
        params.include_stop_str_in_output,
        form,
        skip_special=params.skip_special_tokens,
        constrained=form.constrains(params.structured_outputs),
    )
