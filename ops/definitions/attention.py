import math
from collections.abc import Iterator
from typing import Annotated

import torch
from torch import Tensor

from ...reference.ops.attention import AttentionSpec, KvSpec, paged_attention
from ..op import Arguments, Bound, Implementation, Op, Reads, Writes
from ..small_cases import LENGTHS, QUERIES, full_pages, of_any_layer, random, two_sequences

__all__ = ["AttentionKernel", "AttentionSpec"]


class AttentionKernel(Implementation):
    spec: AttentionSpec

    def bind(
        self,
        query: Annotated[Tensor, Reads("tokens heads head_dim", strided=True)],
        pages: Annotated[Tensor, Reads("pool layout.page_bytes", torch.uint8, strided=True)],
        block_tables: Annotated[Tensor, Reads("seqs blocks", torch.int32, into="pages")],
        seq_lens: Annotated[Tensor, Reads("seqs", torch.int32)],
        query_lens: Annotated[Tensor, Reads("seqs", torch.int32)],
        out: Annotated[Tensor, Writes("tokens heads head_dim", strided=True)],
        scale: float,
        window: int | None = None,
        sinks: Annotated[Tensor | None, Reads("heads", torch.float32)] = None,
    ) -> Bound:
        cache = self.spec.layout, pages, block_tables, seq_lens, query_lens
        return lambda: out.copy_(paged_attention(query, *cache, scale, window, sinks))


class AttentionOp(Op):
    reference = AttentionKernel

    def stand_ins(self, spec: KvSpec) -> list[KvSpec]:
        """Each head size and block size is code of its own."""
        return [of_any_layer(spec)]

    def small_case(
        self, kernel: AttentionKernel, spec: AttentionSpec, device: torch.device
    ) -> Iterator[Arguments]:
        heads = 2 * spec.layout.kv_heads
        yield two_sequences(full_pages(spec.layout, device, max(LENGTHS))) | {
            "query": random(spec.dtype, device, sum(QUERIES), heads, spec.head_dim),
            "scale": 32 / math.sqrt(spec.head_dim),  # a few keys get most of the weight
            "window": 290,
            "sinks": random(torch.float32, device, heads),
        }
