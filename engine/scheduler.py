"""Continuous batching: which sequences get how many tokens in the next step. No tensors here."""

from collections import OrderedDict
from typing import Generic, TypeVar

from .pages import PageManager, Sequence

S = TypeVar("S", bound=Sequence)


class Scheduler(Generic[S]):
    """First come, first served. When blocks run out, the newest sequence goes back to wait."""

    def __init__(self, pages: PageManager, max_tokens: int, max_seqs: int) -> None:
        self.pages = pages
        self.max_tokens, self.max_seqs = max_tokens, max_seqs
        self.waiting: OrderedDict[S, None] = OrderedDict()
        self.running: list[S] = []
        self.preemptions = 0
        #: The last sequence that did not fit, and how many blocks were available then.
        self._refused: tuple[S | None, int] = None, 0

    def add(self, seq: S) -> None:
        self.waiting[seq] = None

    def remove(self, seq: S) -> None:
        """Forgets a sequence, wherever it is."""
        if seq is self._refused[0]:
            self._refused = None, 0
        if seq in self.waiting:
            del self.waiting[seq]
        elif seq in self.running:
            self.running.remove(seq)
            self.pages.release(seq)

    def schedule(self) -> dict[S, int]:
        """Each sequence of the next step with its number of tokens; their blocks are allocated."""
        batch: dict[S, int] = {}
        budget, preemptions = self.max_tokens, self.preemptions
        while budget and len(batch) < len(self.running):
            seq = self.running[len(batch)]
            count = min(budget, len(seq.tokens) - seq.computed)
            if self.pages.grow(seq, count):
                batch[seq] = count
                budget -= count
            else:
                self._preempt_newest()
        if budget and self.waiting and self.preemptions == preemptions:
            self._admit(batch, budget)
        return batch

    def _admit(self, batch: dict[S, int], budget: int) -> None:
        pages = self.pages
        coming = {digest for seq in batch for digest in pages.coming_digests(seq)}
        while self.waiting and budget and len(self.running) < self.max_seqs:
            seq = next(iter(self.waiting))
            # Looking its prefix up takes a pass over its prompt, so that is not done at every step.
            if seq is self._refused[0] and pages.pool.available <= self._refused[1]:
                return
            pages.start(seq)
            count = min(budget, len(seq.tokens) - seq.computed)
            # A prefix that another sequence is computing will be a cache hit in a later step.
            too_early = pages.awaited_digest(seq) in coming
            fits = not too_early and pages.can_finish(seq, self.max_tokens)
            if not (fits and pages.grow(seq, count)):
                pages.release(seq)
                self._refused = None if too_early else seq, pages.pool.available
                return
            self._refused = None, 0
            del self.waiting[seq]
            self.running.append(seq)
            coming.update(pages.coming_digests(seq))
            batch[seq] = count
            budget -= count

    def _preempt_newest(self) -> None:
        seq = self.running.pop()
        self.pages.release(seq)
        self.waiting[seq] = None
        self.waiting.move_to_end(seq, last=False)
        self.preemptions += 1
