"""The KV layouts that the records cover, and the vectors that try their codecs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ....reference.formats.kv_formats import KV_FORMATS
from ....reference.formats.kv_layout import KvLayout
from ....reference.formats.latent_layout import LATENT_FORMATS, LatentLayout, Layout
from ....reference.ops.attention import KvSpec
from ...harness.buffers import POISON
from ...harness.real_sizes import FAR_BYTES
from ...harness.record import C, Record
from .values import DTYPES, HALVES

#: Block size, KV heads and head size.
Geometry = tuple[int, int, int]

# Neither is a power of two, so dividing by one differs from multiplying by its inverse.
_KEY_SCALE, _VALUE_SCALE = 0.3, 1.7


class CacheRecord(Record[C]):
    """For an op whose spec is a layout. Its cases have the fields `layout` and `far`."""

    def spec(self, case: Any) -> KvSpec:
        kind: Any = self.definition.spec
        spec: KvSpec = kind(case.layout)
        return spec

    def in_each_format(self, case: Any) -> Iterator[C]:
        """Its geometry, plain in each dtype and quantized in each 16-bit one."""
        layouts: Sequence[Layout]
        if isinstance(own := case.layout, LatentLayout):
            layouts = latents(own.block_size, own.rank, own.rope_dim)
        else:
            geometry = own.block_size, own.kv_heads, own.head_dim
            layouts = *plain(*geometry), *(each for t in HALVES for each in quantized(*geometry, t))
        return (replace(case, layout=layout) for layout in layouts)

    def first_row(self, case: Any) -> int:
        """Where a case's pages lie in the pool: if `far`, behind 4 GiB of others."""
        return -(-FAR_BYTES // case.layout.page_bytes) if case.far else 0


def plain(block_size: int, kv_heads: int, head_dim: int) -> list[KvLayout]:
    """The unquantized layout in each dtype."""
    return [KvLayout(block_size, kv_heads, head_dim, dtype) for dtype in DTYPES]


def quantized(
    block_size: int, kv_heads: int, head_dim: int, *dtypes: torch.dtype, scaled: bool = True
) -> list[KvLayout]:
    """Every other format, in `dtypes` or by default in all."""
    scales = (_KEY_SCALE, _VALUE_SCALE) if scaled else (1.0, 1.0)
    return [
        KvLayout(block_size, kv_heads, head_dim, dtype, kv_format.scaled(*scales))
        for kv_format in KV_FORMATS.values()
        if kv_format.quantized
        for dtype in dtypes or DTYPES
    ]


def latents(block_size: int, rank: int, rope_dim: int) -> list[LatentLayout]:
    """Plain in each dtype, and in each other format in the 16-bit ones."""
    formats = (KV_FORMATS[name].scaled(_KEY_SCALE, _KEY_SCALE) for name in LATENT_FORMATS)
    return [
        LatentLayout(block_size, rank, rope_dim, dtype, format)
        for format in formats
        for dtype in (HALVES if format.quantized else DTYPES)
    ]


def usual(block_size: int = 16, kv_heads: int = 1, head_dim: int = 32) -> KvLayout:
    return KvLayout(block_size, kv_heads, head_dim, torch.bfloat16)


def poisoned_pages(layout: Layout, blocks: int) -> Tensor:
    return torch.full((blocks, layout.page_bytes), POISON, dtype=torch.uint8)


def awkward_vectors(rng: torch.Generator, layout: Layout, tokens: int) -> Tensor:
    """[tokens, kv_heads, head_dim]: in turn, each kind that a codec may mishandle."""
    x = torch.randn(tokens, layout.kv_heads, layout.head_dim, generator=rng)
    limits = torch.finfo(layout.dtype)
    x[0::16] = x[0::16].sign() * limits.max  # its range and its norm overflow fp32
    x[1::16] = x[1::16].tanh() * limits.max
    x[2::16] *= limits.tiny  # partly subnormal, and its squares underflow
    x[3::16] = 0
    x[4::16] = x[4::16, :, :1]  # constant
    x[5::16] = -limits.max
    x[6::16, :, -1] = torch.nan
    x[7::16, :, 0] = torch.inf
    x[8::16, :, -1] = -torch.inf
    x[9::16] = x[9::16] / 8 + 100  # a range that is small beside its offset
    x[10::16, :, 1:] = 0  # one channel
    x[11::16] = (x[11::16] * 8).round() / 2  # on the boundaries between codes
    x[12::16] *= 300  # around the largest e4m3
    x[13::16] *= 2**-8  # around e4m3's subnormals
    x[14::16] *= 2**-15  # around e5m2's
    return x.to(layout.dtype)
