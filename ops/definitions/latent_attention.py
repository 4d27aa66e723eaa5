import math
from collections.abc import Iterator
from typing import Annotated

import torch
from torch import Tensor

from ...reference.ops.latent_attention import LatentAttentionSpec, latent_attention
from ..op import Arguments, Bound, Implementation, Op, Reads, Writes
from ..small_cases import LENGTHS, QUERIES, full_latent_pages, random, two_sequences

__all__ = ["LatentAttentionKernel", "LatentAttentionSpec"]


class LatentAttentionKernel(Implementation):
    spec: LatentAttentionSpec

    def bind(
        self,
        query: Annotated[Tensor, Reads("tokens heads rank", strided=True)],
        rope_query: Annotated[Tensor, Reads("tokens heads rope_dim", strided=True)],
        pages: Annotated[Tensor, Reads("pool layout.page_bytes", torch.uint8, strided=True)],
        block_tables: Annotated[Tensor, Reads("seqs blocks", torch.int32, into="pages")],
        seq_lens: Annotated[Tensor, Reads("seqs", torch.int32)],
        query_lens: Annotated[Tensor, Reads("seqs", torch.int32)],
        out: Annotated[Tensor, Writes("tokens heads rank", strided=True)],
        scale: float,
    ) -> Bound:
        cache = self.spec.layout, pages, block_tables, seq_lens, query_lens
        return lambda: out.copy_(latent_attention(query, rope_query, *cache, scale))


class LatentAttentionOp(Op):
    reference = LatentAttentionKernel

    def small_case(
        self, kernel: LatentAttentionKernel, spec: LatentAttentionSpec, device: torch.device
    ) -> Iterator[Arguments]:
        batch = two_sequences(full_latent_pages(spec.layout, device, max(LENGTHS)))
        yield batch | {
            "query": random(spec.dtype, device, sum(QUERIES), 3, spec.rank),
            "rope_query": 2 * random(spec.dtype, device, sum(QUERIES), 3, spec.rope_dim),
            "scale": 32 / math.sqrt(spec.layout.head_dim),  # a few keys get most of the weight
        }
