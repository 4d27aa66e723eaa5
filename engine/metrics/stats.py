"""What each step did, for the logs and the server's metrics. Gathered only if someone listens."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ..cache.states import Cost
from ..runtime.request import Completion
from ..runtime.scheduler import Scheduler
from .cost import CostModel


@dataclass(frozen=True)
class Load:
    running: int
    waiting: int
    #: The share of the blocks that sequences hold. Those kept only as a prefix cache are free.
    kv_usage: float


def load_of(scheduler: Scheduler[Completion]) -> Load:
    """Any thread may call this: it reads only lengths."""
    pool = scheduler.cache.pool
    return Load(len(scheduler.running), len(scheduler.waiting), len(pool.holders) / pool.num_blocks)


@dataclass
class StepStats:
    #: Readings of `time.monotonic`.
    start: float = 0
    end: float = 0
    #: Sequences that computed their prompt, or their tokens again after a preemption.
    context_seqs: int = 0
    context_tokens: int = 0
    #: Sequences that computed the one token that they drew last.
    generation_seqs: int = 0
    #: Of those: how many had drafts, the tokens that they drafted, and the further ones they drew.
    drafts: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0
    preemptions: int = 0
    #: Of each sequence that began in this step: its prompt's length, and how much of it was cached.
    prefix_lookups: list[tuple[int, int]] = field(default_factory=list)
    #: Sequences that drew their first token.
    opened: list[Completion] = field(default_factory=list)
    #: Of each other that drew one: the seconds since its last.
    token_gaps: list[float] = field(default_factory=list)
    #: Sequences that drew a token, or failed to.
    drew: list[Completion] = field(default_factory=list)
    cost: Cost = field(default_factory=Cost)
    load: Load = Load(0, 0, 0)

    @property
    def generated_tokens(self) -> int:
        return len(self.opened) + len(self.token_gaps) + self.accepted_tokens


class StepWatch:
    """Notes how a scheduled batch stands, to tell afterwards what its step did."""

    def __init__(self, batch: Mapping[Completion, int], preemptions: int, caching: bool) -> None:
        self._stats = stats = StepStats(start=time.monotonic(), preemptions=preemptions)
        self._spans = [(count, seq.computed + count) for seq, count in batch.items()]
        self._every_row = any(seq.needs_every_row for seq in batch)
        self._drawing: list[tuple[Completion, float | None, int]] = []
        for seq, count in batch.items():
            if seq.start_time is None:
                seq.start_time = stats.start
                if caching:
                    stats.prefix_lookups.append((seq.prompt_length, seq.computed))
            if seq.computed + count >= len(seq.tokens):
                self._drawing.append((seq, seq.last_token_time, len(seq.tokens)))
            if seq.decoding:
                stats.generation_seqs += 1
                stats.drafts += bool(seq.drafts)
                stats.draft_tokens += len(seq.drafts)
            else:
                stats.context_seqs += 1
                stats.context_tokens += count

    def finish(self, costs: CostModel, head_rows: Sequence[int], load: Load) -> StepStats:
        stats = self._stats
        stats.end, stats.load = time.monotonic(), load
        if self._spans:
            layers = costs.forward(self._spans, every_row=self._every_row)
            stats.cost = sum(map(costs.head, head_rows), layers)
        for seq, before, length in self._drawing:
            stats.drew.append(seq)
            stats.accepted_tokens += max(0, len(seq.tokens) - length - 1)
            if seq.last_token_time is None or seq.finish_reason == "error":
                continue
            if before is None:
                stats.opened.append(seq)
            else:
                stats.token_gaps.append(seq.last_token_time - before)
        return stats
