"""The ops on a paged KV cache."""

import torch
from torch import Tensor

from ...reference.ops.attention import AttentionSpec, KvWriteSpec
from ..native.kv_cache import cache_fields, vector_fields
from ..tensors import check_attention
from .call import Call, Native

_CPU = torch.device("cpu")


class KvWrite(Native):
    spec: KvWriteSpec

    def bind(self, key: Tensor, value: Tensor, slots: Tensor, pages: Tensor) -> Call:
        layout = self.spec.layout
        vectors = vector_fields(layout, key, value, slots, _CPU)
        return self.call("KvWriteArgs", **vectors, **cache_fields(layout, pages, _CPU))


class Attention(Native):
    spec: AttentionSpec

    def bind(
        self,
        query: Tensor,
        pages: Tensor,
        block_tables: Tensor,
        seq_lens: Tensor,
        query_lens: Tensor,
        out: Tensor,
        scale: float,
        window: int | None = None,
        sinks: Tensor | None = None,
    ) -> Call:
        layout = self.spec.layout
        tokens, heads = query.shape[:2]
        seqs, table_width = block_tables.shape
        check_attention(layout, query, block_tables, seq_lens, query_lens, out, window, sinks)
        return self.call(
            "AttentionArgs",
            query=query,
            block_tables=block_tables,
            seq_lens=seq_lens,
            query_lens=query_lens,
            sinks=sinks,
            out=out,
            seqs=seqs,
            tokens=tokens,
            heads=heads,
            table_width=table_width,
            window=min(window or 0, table_width * layout.block_size),
            scale=scale,
            **cache_fields(layout, pages, _CPU),
        )
