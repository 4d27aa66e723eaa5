"""The FLOPs of a step, and the bytes that it has to move.

Only matrix products count as FLOPs. The bytes are weights, once a step, and the sequences' states.
Activations are left out: most stay in the caches.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from ..cache.states import Cost, Span
from ..planning.plan import Plan


class CostModel:
    """Like blocks are summed here, so that counting a step does not loop over them."""

    def __init__(self, plan: Plan) -> None:
        vocabulary, *blocks = plan.blocks
        self._head = vocabulary.work["head"]
        work = [one for block in blocks for one in block.work.values()]
        self._token_flops = sum(one.flops_a_token for one in work)
        #: By the chance that a token passes them over.
        self._weight_bytes: Counter[float] = Counter()
        for one in work:
            self._weight_bytes[one.passed_over] += one.nbytes
        self._states = Counter(plan.cache.states)
        owned = {one.block.layer: one.state for one in blocks if one.state}
        lenders = (one.block.borrows_from for one in blocks)
        self._borrowed = Counter(owned[layer] for layer in lenders if layer is not None)

    def forward(self, spans: Sequence[Span]) -> Cost:
        """Of the layers. The experts that are read are those expected if routing is even."""
        tokens = sum(new for new, _ in spans)
        read = sum(nbytes * (1 - missed**tokens) for missed, nbytes in self._weight_bytes.items())
        states = (state.cost(spans) * count for state, count in self._states.items())
        borrowed = (
            replace(one.cost(spans), written_bytes=0) * n for one, n in self._borrowed.items()
        )
        return sum((*states, *borrowed), Cost(tokens * self._token_flops, read))

    def head(self, rows: int) -> Cost:
        """Of one call of the LM head."""
        return Cost(rows * self._head.flops_a_token, self._head.nbytes)
