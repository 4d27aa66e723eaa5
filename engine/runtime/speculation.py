"""Chooses how many of its guesses each sequence drafts, so that a step gains more than it costs.

A draft is kept only if it is the token that its position draws anyway, so no result changes.
"""

import functools
import math
from collections import Counter

from ..cache.sequences import Cache
from ..metrics.cost import BALANCE, CostModel
from ..planning.plan import Plan
from ..planning.speculation import Speculation
from .request import Completion

_LEAST_GAIN = 1.03
_REMEMBERED_SHAPES = 4096


class Speculator:
    def __init__(self, plan: Plan, costs: CostModel, settings: Speculation) -> None:
        self._settings = settings
        # Every row needs its logits.
        self._most_rows = min(plan.options.max_num_batched_tokens, plan.options.max_num_seqs)
        balance = BALANCE[plan.device.type]

        @functools.lru_cache(_REMEMBERED_SHAPES)
        def duration(seqs: int, drafts: int, context: int) -> float:
            """In the time for a byte. Reading and multiplying overlap, though not fully."""
            spans = [(1, context)] * (seqs - 1) + [(1 + drafts, context + drafts)]
            cost = costs.forward(spans, every_row=True) + costs.head(seqs + drafts)
            return math.hypot(cost.read_bytes + cost.written_bytes, cost.flops / balance)

        self._duration = duration

    def add_drafts(self, batch: dict[Completion, int], cache: Cache) -> None:
        """To a batch that only decodes. Beside a prompt, a step has no time to spare."""
        room = self._most_rows - len(batch)
        if room <= 0 or not batch or not all(seq.decoding for seq in batch):
            return
        most, least_match = min(room, self._settings.most_tokens), self._settings.least_match
        guesses = {seq: seq.guess(most, least_match) for seq in batch}
        ranked = [(guess.chance, seq) for seq, own in guesses.items() for guess in own]
        ranked.sort(key=lambda pair: -pair[0])
        context = 1 << (sum(seq.computed for seq in batch) // len(batch)).bit_length() - 1
        duration = functools.partial(self._duration, len(batch), context=context)
        expected, chosen = float(len(batch)), 0
        best = _LEAST_GAIN * expected / duration(0)
        for count, (chance, _) in enumerate(ranked[:room], 1):
            if (rate := (expected := expected + chance) / duration(count)) > best:
                best, chosen = rate, count
        for seq, count in Counter(seq for _, seq in ranked[:chosen]).items():
            cache.reserve_drafts(seq, [guess.token for guess in guesses[seq][:count]])
            batch[seq] += len(seq.drafts)
