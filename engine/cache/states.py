"""What a block keeps of each sequence. Every kind takes one page in each of its pool blocks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor

from ...reference.formats.kv_formats import KvFormat
from ...reference.formats.kv_layout import KvLayout
from ...reference.formats.latent_layout import LATENT_FORMATS, LatentLayout
from ...reference.ops.attention import AttentionSpec, KvWriteSpec
from ...reference.ops.latent_attention import LatentAttentionSpec, LatentWriteSpec
from ...registry import Spec, UnsupportedError
from .retention import Pages, Retention, Snapshots

_CACHE_LINE = 64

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

    def __mul__(self, times: int) -> "Cost":
        return Cost(times * self.flops, times * self.read_bytes, times * self.written_bytes)


class State:
    @property
    def name(self) -> str:
        raise NotImplementedError

    @property
    def retention(self) -> Retention:
        raise NotImplementedError

    @property
    def page_bytes(self) -> int:
        raise NotImplementedError

    @property
    def quantized(self) -> bool:
        return False

    def in_blocks_of(self, tokens: int) -> Self:
        return self

    def specs(self) -> dict[str, Spec]:
        """The kernels that depend on its format."""
        return {}

    def view(self, pages: Tensor) -> Tensor:
        """Its [blocks, page_bytes] of the pool, as its kernels take them."""
        return pages

    def cost(self, spans: Sequence[Span]) -> Cost:
        """Of using it in a step."""
        raise NotImplementedError


@dataclass(frozen=True)
class KvState(State):
    layout: KvLayout
    window: int | None
    #: The query heads that read it.
    heads: int
    #: The module below which a checkpoint may have its fp8 scales.
    scales_at: str = field(compare=False)

    @property
    def name(self) -> str:
        return self.layout.format.name

    @property
    def retention(self) -> Retention:
        return Pages(self.window)

    @property
    def page_bytes(self) -> int:
        return self.layout.page_bytes

    @property
    def quantized(self) -> bool:
        return self.layout.format.quantized

    def in_blocks_of(self, tokens: int) -> Self:
        return replace(self, layout=replace(self.layout, block_size=tokens))

    def in_format(self, format: KvFormat) -> Self:
        return replace(self, layout=replace(self.layout, format=format))

    def specs(self) -> dict[str, Spec]:
        return {"write": KvWriteSpec(self.layout), "attention": AttentionSpec(self.layout)}

    def cost(self, spans: Sequence[Span]) -> Cost:
        """Attention counts only over the keys that a token sees."""
        token_bytes = self.page_bytes // self.layout.block_size
        pairs = sum(self._pairs(end) - self._pairs(end - new) for new, end in spans)
        seen = sum(min(end, (self.window or end) + new - 1) for new, end in spans)
        flops = pairs * 2 * self.heads * (self.layout.head_dim + self.layout.value_dim)
        return Cost(flops, seen * token_bytes, sum(new for new, _ in spans) * token_bytes)

    def _pairs(self, length: float) -> float:
        """How many keys the first `length` tokens of a sequence see, in all."""
        width = min(length, self.window or length)
        return width * (width + 1) / 2 + (length - width) * width


@dataclass(frozen=True)
class LatentState(KvState):
    layout: LatentLayout  # type: ignore[assignment]

    def in_format(self, format: KvFormat) -> Self:
        if format.name not in LATENT_FORMATS:
            raise UnsupportedError(
                f"kv_cache_dtype={format.name!r} is not implemented for latent attention; "
                f"these are: {', '.join(LATENT_FORMATS)}"
            )
        return super().in_format(format)

    def specs(self) -> dict[str, Spec]:
        return {
            "write": LatentWriteSpec(self.layout),
            "attention": LatentAttentionSpec(self.layout),
        }


@dataclass(frozen=True)
class RecurrentState(State):
    """An fp32 tensor, whatever the KV cache's format."""

    shape: tuple[int, ...]
    #: Of the products with it.
    flops_a_token: int = 0

    @property
    def name(self) -> str:
        return "recurrent"

    @property
    def retention(self) -> Retention:
        return Snapshots()

    @property
    def page_bytes(self) -> int:
        return -(-self._bytes // _CACHE_LINE) * _CACHE_LINE

    def view(self, pages: Tensor) -> Tensor:
        return pages[:, : self._bytes].view(torch.float32).view(len(pages), *self.shape)

    def cost(self, spans: Sequence[Span]) -> Cost:
        flops = self.flops_a_token * sum(new for new, _ in spans)
        return Cost(flops, self._bytes * len(spans), self._bytes * len(spans))

    @property
    def _bytes(self) -> int:
        return math.prod(self.shape) * torch.float32.itemsize
