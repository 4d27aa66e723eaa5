"""The FLOPs of a step, and the bytes that it has to move.

Only matrix products count as FLOPs. The bytes are weights, once a step, and the sequences' states.
Activations are left out: most stay in the caches.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ..blocks.block import start_of_tail
from ..cache.states import Cost, Span, State
from ..planning.plan import BlockPlan, Plan

#: The operations that take as long as reading a byte; a CPU with many cores has more. It is not
#: measured, so that the same call takes the same steps.
BALANCE = {"cpu": 6, "cuda": 100}


class _Blocks:
    """Like blocks are summed here, so that counting a step does not loop over them."""

    def __init__(self, blocks: Sequence[BlockPlan], states: Mapping[int | None, State]) -> None:
        work = [one for block in blocks for one in block.work.values()]
        self._token_flops = sum(one.flops_a_token for one in work)
        #: By the chance that a token passes them over.
        self._weight_bytes: Counter[float] = Counter()
        for one in work:
            self._weight_bytes[one.passed_over] += one.nbytes
        self._states = Counter(one.state for one in blocks if one.state)
        lenders = (one.block.borrows_from for one in blocks)
        self._borrowed = Counter(states[layer] for layer in lenders if layer is not None)

    def cost(self, spans: Sequence[Span]) -> Cost:
        tokens = sum(new for new, _ in spans)
        read = sum(nbytes * (1 - missed**tokens) for missed, nbytes in self._weight_bytes.items())
        states = (state.cost(spans) * count for state, count in self._states.items())
        borrowed = (
            replace(one.cost(spans), written_bytes=0) * n for one, n in self._borrowed.items()
        )
        return sum((*states, *borrowed), Cost(tokens * self._token_flops, read))


class CostModel:
    def __init__(self, plan: Plan) -> None:
        vocabulary, *blocks = plan.blocks
        self._head = vocabulary.work["head"]
        states = {one.block.layer: one.state for one in blocks if one.state}
        tail = start_of_tail([one.block for one in blocks], plan.dtype)
        self._body, self._tail = _Blocks(blocks[:tail], states), _Blocks(blocks[tail:], states)

    def forward(self, spans: Sequence[Span], *, every_row: bool = False) -> Cost:
        """Of the layers. The experts that are read are those expected if routing is even."""
        in_tail = spans if every_row else [(1, end) for _, end in spans]
        return self._body.cost(spans) + self._tail.cost(in_tail)

    def head(self, rows: int) -> Cost:
        """Of one call of the LM head."""
        return Cost(rows * self._head.flops_a_token, self._head.nbytes)
