"""A paged KV cache as both libraries take it."""

import functools

import torch
from torch import Tensor

from ...reference.formats.kv_codecs import Rotated
from ...reference.formats.kv_layout import KvLayout
from ...reference.formats.latent_layout import Layout
from ...reference.formats.turboquant import centroids, rotation
from ..tensors import check_vectors, rows
from .abi import CONSTANTS

_CODECS = {
    "bfloat16": "kBf16",
    "float16": "kFp16",
    "float8_e4m3fn": "kE4M3",
    "float8_e5m2": "kE5M2",
    "uniform8": "kUniform8",
    "uniform4": "kUniform4",
    "uniform3": "kUniform3",
    "rotated4": "kRotated4",
    "rotated3": "kRotated3",
}


def cache_fields(layout: Layout, pages: Tensor, device: torch.device) -> dict[str, object]:
    """The fields of `CacheArgs`."""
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


def vector_fields(
    layout: KvLayout, key: Tensor, value: Tensor, slots: Tensor, device: torch.device
) -> dict[str, object]:
    """The fields that `KvWriteArgs` and `KvGatherArgs` add to those."""
    check_vectors(layout, key, value, slots, device)
    return {"key": key, "value": value, "slots": slots, "tokens": len(key)}


@functools.cache
def _rotation(dim: int, device: torch.device) -> Tensor:
    return rotation(dim).float().to(device)


@functools.cache
def _centroids(bits: int, device: torch.device) -> Tensor:
    return centroids(bits).repeat(16 >> bits).to(device)
