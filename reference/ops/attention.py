from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from ..formats.kv_layout import KvLayout
from ..formats.latent_layout import Layout
from ..precision import widen, without_autocast

_SCORES_AT_ONCE = 1 << 24  # bounds the memory of a long prefill


@dataclass(frozen=True)
class KvSpec:
    op: ClassVar[str]
    layout: KvLayout

    @property
    def dtype(self) -> torch.dtype:
        return self.layout.dtype

    @property
    def format(self) -> str:
        return self.layout.format.name

    @property
    def head_dim(self) -> int:
        return self.layout.head_dim


@dataclass(frozen=True)
class KvWriteSpec(KvSpec):
    """The op's meaning is `KvLayout.write`."""

    op: ClassVar[str] = "kv_write"


@dataclass(frozen=True)
class AttentionSpec(KvSpec):
    op: ClassVar[str] = "attention"


def paged_attention(
    query: Tensor,
    layout: Layout,
    pages: Tensor,
    block_tables: Tensor,
    seq_lens: Tensor,
    query_lens: Tensor,
    scale: float,
    window: int | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Causal attention of each sequence's last `query_lens` tokens over its cached ones.

    query: [tokens, heads, head_dim], sequence after sequence; block_tables: [seqs, blocks];
    seq_lens, query_lens: [seqs]. A token sees itself and, with `window`, only the window - 1 tokens
    before it; blocks that no query sees are not read. sinks: [heads], a score that joins each
    softmax and has no value. The result is [tokens, heads, value_dim], and is rounded once, to the
    query's dtype.
    """
    out = query.new_zeros(*query.shape[:2], layout.value_dim)
    start = 0
    for table, length, count in zip(
        block_tables, seq_lens.tolist(), query_lens.tolist(), strict=True
    ):
        step = max(1, _SCORES_AT_ONCE // max(1, length * query.shape[1]))
        for first in range(length - count, length, step):
            end = min(length, first + step)
            seen = torch.arange(max(0, first + 1 - window) if window else 0, end, device=out.device)
            blocks = table[seen // layout.block_size].long()
            key, value = layout.read(pages, blocks * layout.block_size + seen % layout.block_size)
            rows = slice(start, start := start + end - first)
            out[rows] = attention(query[rows], key, value, scale, window, sinks)
    return out


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    window: int | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """One sequence, unrounded. The queries belong to the last of the keys' tokens.

    query: [queries, heads, head_dim]; key, value: [tokens, kv_heads, head_dim]. Consecutive heads
    share a KV head.
    """
    q = widen(query).unflatten(1, (key.shape[1], -1))
    with without_autocast(q):
        scores = torch.einsum("qhgd,khd->hgqk", q, key.to(q.dtype)) * scale
    positions = torch.arange(len(key), device=key.device)
    age = positions[len(key) - len(q) :, None] - positions
    scores = scores.masked_fill((age < 0) | (age >= (window or len(key))), -torch.inf)
    if sinks is not None:
        sink_scores = sinks.to(q.dtype).reshape(key.shape[1], -1, 1, 1).expand(-1, -1, len(q), 1)
        scores = torch.cat([scores, sink_scores], dim=-1)
    weights = scores.softmax(-1)[..., : len(key)]
    with without_autocast(q):
        return torch.einsum("hgqk,khd->qhgd", weights, value.to(q.dtype)).flatten(1, 2)
