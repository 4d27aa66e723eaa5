"""The engine's loop: schedule, run the model, sample, and hand tokens to their requests."""

import itertools
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace

from torch import Tensor

from ...accelerated.cpu.team import own_team
from ...reference.sampling.noise import derive
from ...reference.sampling.sampling_params import SamplingParams
from ...registry.forks import fork_safe_lock
from ..cache.sequences import Cache
from ..metrics import peak
from ..metrics.cost import CostModel
from ..metrics.stats import StepStats, StepWatch, load_of
from ..metrics.stats_log import StatsLog
from ..parallel.lockstep import LockstepRunner
from ..planning.kernels import Kernels
from ..planning.plan import Plan
from ..planning.speculation import speculation
from ..text.prompts import EncodedPrompt, PromptEncoder
from .decoder import Decoder
from .graphs import capturer_for
from .pace import Pace
from .request import Completion, Request
from .runner import Runner
from .scheduler import Scheduler
from .speculation import Speculator

_PEAK_TRIES = 3
_BRIEF_TOKENS = 4  # of output, for a request that may go ahead of the others


def start_runner(plan: Plan, decoder: Decoder, kernels: Kernels) -> Runner:
    runner = (LockstepRunner if decoder.ranks else Runner)(
        decoder,
        kernels,
        plan.cache,
        num_blocks=plan.num_blocks,
        tokens=plan.options.max_num_batched_tokens,
        seqs=plan.options.max_num_seqs,
        positions=plan.max_model_len,
    )
    if decoder.ranks:
        decoder.ranks.wait_for_all()
    if not plan.options.enforce_eager and (capturer := capturer_for(plan.device, plan.selections)):
        runner.capture(capturer)
    if isinstance(runner, LockstepRunner):
        with _threads_for(plan):
            runner.take_part()
    return runner


def _threads_for(plan: Plan) -> AbstractContextManager[None]:
    return own_team() if plan.native else nullcontext()


class Engine:
    """Any thread may call it. Whoever steps it advances every request."""

    def __init__(
        self, plan: Plan, decoder: Decoder, kernels: Kernels, prompts: PromptEncoder
    ) -> None:
        self.plan, self.decoder = plan, decoder
        self.prompts = prompts
        self.runner = start_runner(plan, decoder, kernels)
        self._costs = CostModel(plan)
        self._pace = Pace(self._costs, plan.device.type, plan.options.max_num_batched_tokens)
        self.scheduler = self._new_scheduler()
        self._lock = fork_safe_lock()
        self._numbers = itertools.count()
        self._live: set[Request] = set()
        self._aborted: deque[Request] = deque()
        self._torn = False
        asked = speculation(plan.options.speculative_config, plan.invariant)
        self._speculator = Speculator(plan, self._costs, asked) if asked else None
        rates = None
        if plan.options.enable_mfu_metrics:
            rates = peak.peak_rates(plan, peak.STREAM_BYTES, peak.ROUNDS, _PEAK_TRIES)
        self.log = StatsLog(plan.options, plan.device.type, rates)
        #: Each is told of every step, by the thread that ran it, which still holds the lock.
        self.observers: list[Callable[[StepStats], None]] = []
        if plan.options.logs_stats:
            self.observers.append(self.log.record)

    def request(
        self, prompt: EncodedPrompt, params: SamplingParams | None, cache_scope: bytes = b""
    ) -> Request:
        """Checks and prepares a request, without queueing it."""
        prompts = self.prompts
        params = prompts.generation.params({}) if params is None else params
        prompts.check_length(prompt.token_ids)  # it may have been encoded under an earlier plan
        number, seed = next(self._numbers), self.plan.options.seed
        if seed is not None and isinstance(params, SamplingParams) and params.seed is None:
            params = replace(params, seed=derive(seed, number))
        return Request(prompt, params, prompts, number, cache_scope)

    def add(self, requests: list[Request], client: Hashable = None) -> None:
        """Queues one call's requests. Calls share the steps, as do the clients that made them."""
        seqs = [completion for request in requests for completion in request.completions]
        brief = len(seqs) == 1 and self._is_brief(seqs[0])
        with self._lock, self._changing():
            self._live.update(requests)
            self.scheduler.add(seqs, client, brief=brief)

    def _is_brief(self, seq: Completion) -> bool:
        one_step = len(seq.tokens) <= self.plan.options.max_num_batched_tokens
        return one_step and seq.max_length - len(seq.tokens) <= _BRIEF_TOKENS

    def abort(self, requests: Iterable[Request]) -> None:
        """Frees what they hold: now, or after the step in progress. A finalizer may call this."""
        self._aborted.extend(requests)
        if not self._lock.locked():
            with self._lock, self._changing():
                pass

    def step(self) -> int:
        """Runs one batch, and returns how many tokens it computed, but for wrong drafts."""
        with self._lock, self._changing():
            scheduler, before = self.scheduler, self.scheduler.preemptions
            batch = scheduler.schedule()
            computed = sum(batch.values())
            if self._speculator:
                self._speculator.add_drafts(batch, scheduler.cache)
            preemptions, watch = scheduler.preemptions - before, None
            if self.observers and (batch or preemptions):
                watch = StepWatch(batch, preemptions, self.plan.options.enable_prefix_caching)
            if batch:
                computed += self._compute(batch)
            if watch:
                stats = watch.finish(self._costs, self.runner.head_rows, load_of(scheduler))
                for observe in self.observers:
                    observe(stats)
            return computed

    def paused(self) -> AbstractContextManager[object]:
        """While held, no other thread changes any request."""
        return self._lock

    def _compute(self, batch: dict[Completion, int]) -> int:
        """Returns the drafts kept."""
        spans = [(count, seq.computed + count) for seq, count in batch.items()]
        prompting, start = not all(seq.decoding for seq in batch), time.perf_counter()
        with _threads_for(self.plan):
            self.runner.forward(batch)
            kept = self._sample(ready := self._advance(batch))
        # A GPU has finished only if it had a token to give.
        if prompting and (ready or self.plan.device.type == "cpu"):
            self._pace.learn(spans, time.perf_counter() - start)
        return kept

    def _advance(self, batch: dict[Completion, int]) -> dict[Completion, int]:
        """Returns the sequences that need a next token, each with the row of its last one."""
        ready, row = {}, 0
        for seq, count in batch.items():
            if seq.cached_tokens is None:
                seq.cached_tokens = seq.computed
            self._score_prompt(seq, row - seq.computed, seq.computed + count)
            self.scheduler.cache.commit(seq, count - len(seq.drafts))
            row += count
            if seq.computed == len(seq.tokens):
                ready[seq] = row - 1 - len(seq.drafts)
        return ready

    def _score_prompt(self, seq: Completion, row_of_start: int, end: int) -> None:
        at_once, top = self.plan.options.max_num_seqs, seq.params.prompt_logprobs or 0
        while positions := range(seq.unscored.start, min(seq.unscored.stop, end))[:at_once]:
            logits = self.runner.logits([row_of_start + position for position in positions])
            following = [seq.tokens[position + 1] for position in positions]
            seq.add_prompt_logprobs(self.decoder.sampler.logprobs(logits, following, top))

    def _sample(self, ready: dict[Completion, int]) -> int:
        """Draws a token for each, and again while that was its draft. Returns the drafts kept."""
        if not ready:
            return 0
        rows, places, kept = list[int](), {}, 0
        for seq, row in ready.items():
            places[seq] = len(rows)
            rows += range(row, row + 1 + len(seq.drafts))
        logits = self.runner.logits(rows)
        while places:
            first, *_ = own = list(places.values())
            in_a_run = own[-1] - first < len(own)
            right = self._draw(
                list(places), logits[first : own[-1] + 1] if in_a_run else logits[own]
            )
            places = {seq: places[seq] + 1 for seq in right}
            kept += len(right)
        return kept

    def _draw(self, seqs: list[Completion], logits: Tensor) -> list[Completion]:
        """Returns those that drew their first draft, whose logits are then the next."""
        for seq in seqs:  # a GPU is still computing the logits
            seq.row.mask = seq.matcher.mask() if seq.matcher else None
        drawn = self.decoder.sampler.sample(logits, [seq.row for seq in seqs])
        tokens = drawn.token_ids.tolist()  # a GPU's step is waited for here, and nowhere else
        self.runner.check()
        cache, right = self.scheduler.cache, []
        for seq, token, logprobs in zip(seqs, tokens, drawn.logprobs, strict=True):
            seq.accept(token, logprobs)
            if seq.finish_reason:
                seq.let_go()
                self.scheduler.remove(seq)
                if seq.request.finished:
                    self._live.discard(seq.request)
            elif seq.drafts[:1] == [token]:
                cache.keep_draft(seq)
                right.append(seq)
            elif seq.draft_blocks:
                cache.drop_drafts(seq)
        return right

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """Brackets each change. Ctrl-C or a fork can land anywhere in one, so after a change that
        did not finish nothing is trusted: the requests are dropped, and the cache starts empty.
        """
        if self._torn:
            for request in self._live:
                request.lost = True
            self._live = set()
            self.scheduler = self._new_scheduler()
        self._torn = True
        self._drop_aborted()
        yield
        self._drop_aborted()
        self._torn = False

    def _drop_aborted(self) -> None:
        while self._aborted:
            request = self._aborted.popleft()
            if request in self._live:
                self._live.remove(request)
                for completion in request.completions:
                    self.scheduler.remove(completion)

    def _new_scheduler(self) -> Scheduler[Completion]:
        plan, options = self.plan, self.plan.options
        cache = Cache(
            plan.num_blocks,
            plan.cache.block_size,
            plan.cache.retentions,
            options.enable_prefix_caching,
        )
        return Scheduler(cache, options.max_num_batched_tokens, options.max_num_seqs, self._pace)
