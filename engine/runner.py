"""Runs the decoder on a scheduled batch."""

import functools
from collections.abc import Mapping
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from ..accelerated.cpu.call import joined
from ..ops.catalog import CPU
from ..ops.interfaces import Bound
from ..ops.kv_cache import allocate_pages
from .buffers import Buffers, Step
from .decoder import Decoder, LayerCache
from .kv_plan import BLOCK_SIZE, KvPlan
from .pages import Sequence
from .specs import Kernels, cache_specs

S = TypeVar("S", bound=Sequence)
_BOUND_SHAPES = 64
_JOINED_TOKENS = 32  # in a larger step Python costs nothing, and Ctrl-C needs the gaps


class Runner:
    """Owns the KV pool and the buffers. What it returns is overwritten by the next call."""

    def __init__(
        self,
        decoder: Decoder,
        kernels: Kernels,
        kv: KvPlan,
        *,
        num_blocks: int,
        tokens: int,
        seqs: int,
        positions: int,
    ) -> None:
        self.pool = allocate_pages(num_blocks, kv.block_bytes, CPU)
        self.caches = caches = _layer_caches(self.pool, kv, kernels)
        self.buffers = buffers = Buffers(
            decoder.config,
            decoder.dtype,
            tokens=tokens,
            seqs=seqs,
            positions=positions,
            block_size=BLOCK_SIZE,
            groups=len(kv.groups),
        )

        # These do not refer to self, so that dropping the LLM frees its memory at once.
        @functools.lru_cache(_BOUND_SHAPES)
        def forward(tokens: int, seqs: int) -> list[Bound]:
            calls = decoder.bind(Step(buffers, tokens, seqs), caches)
            return joined(calls) if tokens <= _JOINED_TOKENS else list(calls)

        @functools.lru_cache(_BOUND_SHAPES)
        def head(rows: int) -> Bound:
            return decoder.bind_head(buffers.last_hidden[:rows], buffers.logits[:rows])

        self._forward, self._head = forward, head
        #: The rows of each call of the LM head since the last forward pass.
        self.head_rows: list[int] = []

    def forward(self, batch: Mapping[S, int]) -> None:
        """Computes each sequence's next tokens. They become rows, in the batch's order."""
        self.head_rows.clear()
        _run(*self._forward(self.describe(batch), len(batch)))

    def logits(self, rows: list[int]) -> Tensor:
        """The fp32 logits of these rows of the last forward pass: at most `seqs` of them."""
        b = self.buffers
        indices = torch.tensor(rows, device=CPU)
        torch.index_select(b.normed, 0, indices, out=b.last_hidden[: len(rows)])
        _run(self._head(len(rows)))
        self.head_rows.append(len(rows))
        return b.logits[: len(rows)]

    def describe(self, batch: Mapping[S, int]) -> int:
        """Writes the batch's tokens, positions and pages into the buffers. Returns its tokens."""
        b = self.buffers
        token_ids: list[int] = []
        positions: list[int] = []
        tables = b.block_tables.numpy()
        for index, (seq, count) in enumerate(batch.items()):
            token_ids += seq.tokens[seq.computed : seq.computed + count]
            positions += range(seq.computed, seq.computed + count)
            tables[:, index, : len(seq.tables[0])] = seq.tables
        tokens, counts = len(positions), list(batch.values())
        b.token_ids.numpy()[:tokens] = token_ids
        b.positions.numpy()[:tokens] = positions
        b.query_lens.numpy()[: len(batch)] = counts
        b.seq_lens.numpy()[: len(batch)] = [seq.computed + count for seq, count in batch.items()]
        entries, offsets = np.divmod(positions, BLOCK_SIZE)
        blocks = tables[:, np.repeat(np.arange(len(batch)), counts), entries].astype(np.int64)
        b.slots.numpy()[:, :tokens] = blocks * BLOCK_SIZE + offsets
        b.rotary.fill_to(max(positions) + 1)
        return tokens


def _run(*calls: Bound) -> None:
    with torch.autocast("cpu", enabled=False):  # the caller's would change the reference's dtypes
        for call in calls:
            call()


def _layer_caches(pool: Tensor, kv: KvPlan, kernels: Kernels) -> list[LayerCache]:
    caches = {}
    for index, group in enumerate(kv.groups):
        start = 0
        for layer in group.layers:
            layout = kv.layouts[layer]
            pages = pool[:, start : (start := start + layout.page_bytes)]
            caches[layer] = LayerCache(pages, index, **kernels.build(cache_specs(layout)))
    return [caches[layer] for layer in range(len(caches))]
