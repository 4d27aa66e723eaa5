"""The ops on a paged KV cache."""

import functools

import torch
from torch import Tensor

from ...reference.formats.kv_codecs import Rotated
from ...reference.formats.kv_layout import KvLayout
from ...reference.formats.turboquant import centroids, rotation
from ...reference.ops.attention import AttentionSpec, KvWriteSpec
from ..tensors import check_attention, dense, rows
from .abi import CONSTANTS
from .call import Call, Native

_CPU = torch.device("cpu")
_CODECS = {
    "bfloat16": "kBf16",
    "float16": "kFp16",
    "float8_e4m3fn": "kE4M3",
    "float8_e5m2": "kE5M2",
    "uniform4": "kUniform4",
    "uniform3": "kUniform3",
    "rotated4": "kRotated4",
    "rotated3": "kRotated3",
}


class KvWrite(Native):
    spec: KvWriteSpec

    def bind(self, key: Tensor, value: Tensor, slots: Tensor, pages: Tensor) -> Call:
        layout = self.spec.layout
        shape = len(key), layout.kv_heads, layout.head_dim
        return self.call(
            "KvWriteArgs",
            key=rows("key", key, layout.dtype, *shape),
            value=rows("value", value, layout.dtype, *shape),
            slots=dense("slots", slots, torch.int64, len(key)),
            tokens=len(key),
            key_stride=key.stride(0),
            value_stride=value.stride(0),
            **cache_fields(layout, pages, _CPU),
        )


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
            query_stride=query.stride(0),
            out_stride=out.stride(0),
            window=min(window or 0, table_width * layout.block_size),
            scale=scale,
            **cache_fields(layout, pages, _CPU),
        )


def cache_fields(layout: KvLayout, pages: Tensor, device: torch.device) -> dict[str, object]:
    """Of `CacheArgs`, which the CUDA library shares."""
    key, value = layout.key, layout.value
    rotated = isinstance(key, Rotated)
    return {
        "pages": rows("pages", pages, torch.uint8, len(pages), layout.page_bytes, device=device),
        "rotation": _rotation(layout.head_dim, device) if rotated else None,
        "centroids": _centroids(key.bits, device) if rotated else None,
        "num_blocks": len(pages),
        "page_stride": pages.stride(0),
        "block_size": layout.block_size,
        "kv_heads": layout.kv_heads,
        "head_dim": layout.head_dim,
        "key_codec": CONSTANTS[_CODECS[key.name]],
        "value_codec": CONSTANTS[_CODECS[value.name]],
        "dtype": layout.dtype,
        "key_scale": key.scale,
        "value_scale": value.scale,
    }


@functools.cache
def _rotation(dim: int, device: torch.device) -> Tensor:
    return rotation(dim).float().to(device)


@functools.cache
def _centroids(bits: int, device: torch.device) -> Tensor:
    return centroids(bits).repeat(16 >> bits).to(device)
