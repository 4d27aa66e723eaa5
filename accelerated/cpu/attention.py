"""The ops on a paged KV cache."""

from typing import Any

import torch
from torch import Tensor

from ...reference.ops.attention import AttentionSpec, KvWriteSpec
from ...reference.ops.latent_attention import LatentAttentionSpec, LatentWriteSpec
from ..native.kv_cache import cache_fields, vector_fields
from ..tensors import check_attention, check_latents
from .call import Call, Native

_CPU = torch.device("cpu")


class KvWrite(Native):
    spec: KvWriteSpec

    def bind(self, key: Tensor, value: Tensor, slots: Tensor, pages: Tensor) -> Call:
        layout = self.spec.layout
        vectors = vector_fields(layout, key, value, slots, _CPU)
        return self.call("KvWriteArgs", **vectors, **cache_fields(layout, pages, _CPU))


class LatentWrite(Native):
    spec: LatentWriteSpec

    def bind(self, latent: Tensor, slots: Tensor, pages: Tensor) -> Call:
        check_latents(self.spec.layout, latent, slots, _CPU)
        cache = cache_fields(self.spec.layout, pages, _CPU)
        return self.call("LatentWriteArgs", latent=latent, slots=slots, tokens=len(latent), **cache)


class _Attending(Native):
    spec: AttentionSpec | LatentAttentionSpec
    entry = "attention"

    def _bind(
        self,
        query: Tensor,
        rope_query: Tensor | None,
        pages: Tensor,
        block_tables: Tensor,
        seq_lens: Tensor,
        query_lens: Tensor,
        out: Tensor,
        scale: float,
        window: int | None = None,
        sinks: Tensor | None = None,
    ) -> Call:
        layout, lengths = self.spec.layout, (seq_lens, query_lens)
        tokens, heads = query.shape[:2]
        seqs, table_width = block_tables.shape
        check_attention(layout, query, rope_query, block_tables, *lengths, out, window, sinks)
        return self.call(
            "AttentionArgs",
            query=query,
            rope_query=rope_query,
            block_tables=block_tables,
            seq_lens=seq_lens,
            query_lens=query_lens,
            sinks=sinks,
            out=out,
            seqs=seqs,
            tokens=tokens,
            heads=heads,
            value_dim=layout.value_dim,
            table_width=table_width,
            window=min(window or 0, table_width * layout.block_size),
            scale=scale,
            **cache_fields(layout, pages, _CPU),
        )


class Attention(_Attending):
    def bind(self, query: Tensor, *rest: Any) -> Call:
        return self._bind(query, None, *rest)


class LatentAttention(_Attending):
    bind = _Attending._bind
