"""The FLOPs of a step, and the bytes that it has to move.

Only matrix products count as FLOPs, and attention only over the keys that a token sees. The bytes
are weights, once a step, and the KV cache. Activations are left out: most stay in the caches.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from ...reference.formats.weight_formats import WeightFormat, row_bytes
from ..cache.layout import BLOCK_SIZE
from ..planning.plan import Plan

#: A sequence's new tokens, and its length with them.
Span = tuple[int, float]


@dataclass(frozen=True)
class Cost:
    flops: float = 0
    read_bytes: float = 0
    written_bytes: float = 0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(
            self.flops + other.flops,
            self.read_bytes + other.read_bytes,
            self.written_bytes + other.written_bytes,
        )


class CostModel:
    """Like layers are summed here, so that counting a step does not loop over them."""

    def __init__(self, plan: Plan) -> None:
        config = plan.config
        hidden, attended = config.hidden, config.heads * config.head_dim

        def matrix(format: WeightFormat | None, rows: int, columns: int) -> int:
            return rows * row_bytes(format, plan.dtype, columns)

        self._head_flops = 2 * len(config.vocabulary) * hidden
        self._head_bytes = matrix(config.head_format, len(config.vocabulary), hidden)
        self._token_flops = self._shared_bytes = 0
        #: By the chance that a token passes an expert over.
        self._expert_bytes: Counter[float] = Counter()
        #: By window: for a query and a key, and for a cached token.
        self._pair_flops: Counter[int | None] = Counter()
        self._kv_bytes: Counter[int | None] = Counter()
        for layer, layout in zip(config.layers, plan.kv.layouts, strict=True):
            router = layer.routed * layer.experts
            features = config.qkv_width + attended + router + 3 * layer.top_k * layer.width
            self._token_flops += 2 * hidden * features
            self._shared_bytes += (
                matrix(layer.qkv_format, config.qkv_width, hidden)
                + matrix(layer.out_format, hidden, attended)
                + matrix(None, router, hidden)
            )
            self._expert_bytes[1 - layer.top_k / layer.experts] += layer.experts * (
                matrix(layer.experts_format, 2 * layer.width, hidden)
                + matrix(layer.experts_format, hidden, layer.width)
            )
            self._pair_flops[layer.window] += 4 * attended
            self._kv_bytes[layer.window] += layout.page_bytes // BLOCK_SIZE

    def forward(self, spans: Sequence[Span]) -> Cost:
        """Of the layers. The experts that are read are those expected if routing is even."""
        tokens = sum(new for new, _ in spans)
        flops: float = tokens * self._token_flops
        read = self._shared_bytes + sum(
            nbytes * (1 - passed_over**tokens) for passed_over, nbytes in self._expert_bytes.items()
        )
        for window, token_bytes in self._kv_bytes.items():
            pairs = sum(_pairs(end, window) - _pairs(end - new, window) for new, end in spans)
            flops += pairs * self._pair_flops[window]
            read += token_bytes * sum(min(end, (window or end) + new - 1) for new, end in spans)
        return Cost(flops, read, tokens * self._kv_bytes.total())

    def head(self, rows: int) -> Cost:
        """Of one call of the LM head."""
        return Cost(rows * self._head_flops, self._head_bytes)


def _pairs(length: float, window: int | None) -> float:
    """How many keys the first `length` tokens of a sequence see, in all."""
    width = min(length, window or length)
    return width * (width + 1) / 2 + (length - width) * width
