from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from ..formats.latent_layout import LatentLayout
from .attention import paged_attention


@dataclass(frozen=True)
class LatentSpec:
    op: ClassVar[str]
    layout: LatentLayout

    @property
    def dtype(self) -> torch.dtype:
        return self.layout.dtype

    @property
    def format(self) -> str:
        return self.layout.format.name

    @property
    def rank(self) -> int:
        return self.layout.rank

    @property
    def rope_dim(self) -> int:
        return self.layout.rope_dim


@dataclass(frozen=True)
class LatentWriteSpec(LatentSpec):
    """The op's meaning is `LatentLayout.write`."""

    op: ClassVar[str] = "latent_write"


@dataclass(frozen=True)
class LatentAttentionSpec(LatentSpec):
    op: ClassVar[str] = "latent_attention"


def latent_attention(
    query: Tensor,
    rope_query: Tensor,
    layout: LatentLayout,
    pages: Tensor,
    block_tables: Tensor,
    seq_lens: Tensor,
    query_lens: Tensor,
    scale: float,
) -> Tensor:
    """`paged_attention` in which all heads share a key, whose first `rank` elements are its value.

    query: [tokens, heads, rank]; rope_query: [tokens, heads, rope_dim]. The result has the query's
    shape. The caller moves each head's query into the latents' space, and its result out of it.
    """
    whole = torch.cat([query, rope_query], dim=-1)
    return paged_attention(whole, layout, pages, block_tables, seq_lens, query_lens, scale)
