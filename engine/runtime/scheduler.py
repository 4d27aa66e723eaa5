"""Continuous batching: which sequences get how many tokens in the next step. No tensors here."""

import itertools
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from typing import Generic, TypeVar

from ..cache.sequences import Cache, Sequence
from .pace import Pace
from .shares import Call, Shares

S = TypeVar("S", bound=Sequence)


class Scheduler(Generic[S]):
    """A sequence that is decoding gets its token in every step. Calls take turns at what is left.

    While there are several calls, the `pace` shortens each step's prompts.

    When places or blocks run out, they go to the sequences that `Shares` ranks best. One that
    loses its place goes back to wait, and is computed again later.
    """

    def __init__(
        self, cache: Cache, max_tokens: int, max_seqs: int, pace: Pace | None = None
    ) -> None:
        self.cache, self._pace = cache, pace
        self.max_tokens, self.max_seqs = max_tokens, max_seqs
        self.waiting: set[S] = set()
        self.running: list[S] = []
        self.preemptions = 0
        self._shares: Shares[S] = Shares(max_seqs)
        # Looking a prefix up takes a pass over the prompt, so these say when to try again.
        #: Sequences that did not fit, each with the room that there was.
        self._refused: dict[S, int] = {}
        #: Sequences whose prefix another is computing, each with that one and the prefix's length.
        self._following: dict[S, tuple[S, int]] = {}
        #: Within a step: its batch so far, and the blocks that running sequences will yet take.
        self._batch: dict[S, int] = {}
        self._promised: int | None = None

    def add(self, seqs: Iterable[S], client: Hashable = None, *, brief: bool = False) -> None:
        """Queues one call's sequences. A `brief` call needs only a few steps."""
        seqs = list(seqs)
        self.waiting.update(seqs)
        self._shares.add(seqs, client, brief)

    def remove(self, seq: S) -> None:
        """Forgets a sequence, wherever it is."""
        if seq in self.waiting:
            self.waiting.remove(seq)
        elif seq in self.running:
            self.running.remove(seq)
            self.cache.release(seq)
        else:
            return
        self._shares.remove(seq)
        self._refused.clear()
        self._following.pop(seq, None)

    def schedule(self) -> dict[S, int]:
        """Each sequence of the next step with its number of tokens; their blocks are allocated."""
        self._batch = batch = {s: 1 for s in self.running if len(s.tokens) - s.computed == 1}
        self._promised = None
        if self.waiting or len(batch) < len(self.running):
            self._share_out_prefill()
        # A call that came late may have taken the tokens of the sequences that rank worst.
        if (excess := sum(batch.values()) - self.max_tokens) > 0:
            decoding = (seq for seq in self._worst_first() if batch.get(seq) == 1)
            for seq in itertools.islice(decoding, excess):
                del batch[seq]
        for seq in list(batch):
            while seq in batch and not self.cache.reserve(seq, batch[seq]):
                self._preempt(self._worst_first()[0])
        self._batch = {}
        return batch or (self.schedule() if self.running else {})

    def _share_out_prefill(self) -> None:
        budget = self.max_tokens - len(self._batch)
        pace = self._pace if self._shares.contested else None
        if self._shares.contested:
            budget = max(budget, self.max_tokens // 2)
        if pace:
            pace.start_step()
        #: For each client, the place in its own queue from which nothing fits.
        barred: dict[Hashable, tuple[int, int, int]] = {}
        whole = budget
        for call in self._shares.turns() if budget > 0 else ():
            before, cut_short = budget, False
            for seq in itertools.chain(self._prefilling(call), self._admitted(call, barred)):
                count = min(budget, wanted := len(seq.tokens) - seq.computed)
                self._batch[seq] = count = pace.grant(seq.computed, count) if pace else count
                cut_short |= count < wanted
                if not (budget := 0 if pace and pace.spent else budget - count):
                    break
            # A call that only got what others left has not had its turn.
            if budget < before and (before == whole or not cut_short):
                self._shares.served(call)
            if not budget:
                return

    def _prefilling(self, call: Call[S]) -> list[S]:
        return [seq for seq in call.running if seq not in self._batch]

    def _admitted(self, call: Call[S], barred: dict[Hashable, tuple[int, int, int]]) -> Iterator[S]:
        """Starts the call's waiting sequences, one each time that it is asked."""
        while call.waiting:
            seq, place = next(iter(call.waiting)), self._shares.next_place(call)
            if place > barred.get(call.client, place) or self._is_following(seq):
                return
            if not self._start(seq):
                if seq not in self._following:
                    barred[call.client] = place
                return
            self.waiting.remove(seq)
            self.running.append(seq)
            call.start(seq)
            yield seq

    def _start(self, seq: S) -> bool:
        """Gives a sequence its cached prefix, and a place with room for the rest of its tokens."""
        cache, rank = self.cache, self._shares.rank
        full = len(self.running) >= self.max_seqs
        if full and rank(seq) > max(map(rank, self.running)):
            return False
        if len(self.running) == self.max_seqs - 1 and seq is not self._shares.best_waiting():
            return False  # it would lose the last place at once
        if seq in self._refused and self._room() <= self._refused[seq]:
            return False
        cache.match_prefix(seq)
        for other in self.running:
            if length := cache.awaited_from(seq, other):
                cache.release(seq)
                self._following[seq] = other, length
                return False
        needed = cache.needed(seq, self.max_tokens)
        if (losers := self._losers_to(seq, needed - self._room(), full)) is None:
            cache.release(seq)
            self._refused[seq] = self._room()
            return False
        for other in losers:
            self._preempt(other)
        if self._promised is not None:
            self._promised += needed
        return True

    def _is_following(self, seq: S) -> bool:
        leader, length = self._following.get(seq, (seq, 0))
        if leader.tables and leader.computed < length:
            return True
        self._following.pop(seq, None)
        return False

    def _losers_to(self, seq: S, blocks: int, full: bool) -> list[S] | None:
        """Those that must go for `seq` to get more blocks, and a place if all are taken."""
        if blocks <= 0 and not full:
            return []
        losers, let_go = [], Counter[int]()
        for other in self._worst_first():
            if self._shares.rank(other) < self._shares.rank(seq):
                break
            losers.append(other)
            blocks -= self.cache.needed(other, self.max_tokens)
            for block in self.cache.held(other):
                let_go[block] += 1
                blocks -= let_go[block] == self.cache.pool.holders[block]
            if blocks <= 0:
                return losers
        return None

    def _room(self) -> int:
        if self._promised is None:
            self._promised = sum(self.cache.needed(seq, self.max_tokens) for seq in self.running)
        return self.cache.pool.available - self._promised

    def _worst_first(self) -> list[S]:
        return sorted(self.running, key=self._shares.rank, reverse=True)

    def _preempt(self, seq: S) -> None:
        self.running.remove(seq)
        self.cache.release(seq)
        self._batch.pop(seq, None)
        self.waiting.add(seq)
        self._shares.call_of[seq].stop(seq)
        self._promised = None
        self.preemptions += 1
