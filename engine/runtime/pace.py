"""Keeps steps short while several calls share them, so that a long prompt stalls no stream."""

import bisect
import functools
import math
from collections.abc import Sequence

from ..cache.states import Span
from ..metrics.cost import BALANCE, CostModel

STEP_SECONDS = 0.5
_FIRST_FLOPS_A_SECOND = 50e9  # until a step has been timed
_TOKEN_STEP = 8  # few different sizes, as each has its calls bound once
#: However long it takes, a chunk computes for this many times as long as it reads weights.
_LEAST_INTENSITY = 2


class Pace:
    """Learns how fast prompts are computed, and gives each step that much of them."""

    def __init__(self, costs: CostModel, device_type: str, most_tokens: int) -> None:
        self._costs, self._rate = costs, _FIRST_FLOPS_A_SECOND
        #: Within a step: the FLOPs that it has time for, and the tokens that it gets in any case.
        self._left, self._owed = 0.0, 0

        def is_efficient(tokens: int) -> bool:
            cost = costs.forward([(tokens, tokens)])
            return cost.flops >= _LEAST_INTENSITY * BALANCE[device_type] * cost.read_bytes

        sizes = range(_TOKEN_STEP, most_tokens, _TOKEN_STEP)
        self._least = (bisect.bisect(sizes, False, key=is_efficient) + 1) * _TOKEN_STEP

    def start_step(self) -> None:
        self._left, self._owed = self._rate * STEP_SECONDS, self._least

    def grant(self, computed: int, wanted: int) -> int:
        """How many of a sequence's next `wanted` tokens the step has time for: at least one."""
        flops = functools.partial(self._flops, computed)
        if flops(wanted) > self._left:
            sizes = range(_TOKEN_STEP, wanted, _TOKEN_STEP)
            fitting = bisect.bisect(sizes, self._left, key=flops) * _TOKEN_STEP
            wanted = min(wanted, max(fitting, self._owed, _TOKEN_STEP))
        self._left -= flops(wanted)
        self._owed -= wanted
        return wanted

    @property
    def spent(self) -> bool:
        """Whether another sequence would have to wait for the next step."""
        return self._owed <= 0 and self._left < self._flops(0, _TOKEN_STEP)

    def learn(self, spans: Sequence[Span], seconds: float) -> None:
        """From a finished step with a prompt. A short one is bound by memory, and tells nothing."""
        if sum(tokens for tokens, _ in spans if tokens > 1) >= self._least:
            self._rate = math.sqrt(self._rate * self._costs.forward(spans).flops / seconds)

    def _flops(self, computed: int, tokens: int) -> float:
        return self._costs.forward([(tokens, computed + tokens)]).flops
