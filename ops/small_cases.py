"""What the ops' small cases are made of. Nothing here draws from torch's global generator."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..reference.formats.kv_layout import KvLayout
from ..reference.formats.latent_layout import LatentLayout
from ..reference.formats.weight_formats import Weight, Weighted, WeightFormat
from ..reference.ops.attention import KvSpec
from .random_weights import random_weight

TOKENS = 5
#: A matrix kernel may have different code for each of these numbers of rows.
BATCHES = 1, 39, 100
#: A run, and then scattered ones.
SLOTS = *range(16, 48), 3, -1, 60, 0, 9
#: A prefill, and a decode that is long enough to be split.
LENGTHS, QUERIES = (21, 300), (5, 1)
_LEAST_BLOCKS, _LEAST_SLOTS = 4, 64
_HEAD_DIMS = 64, 20  # one that fills whole words, and one that does not


def random(dtype: torch.dtype, device: torch.device, *shape: int) -> Tensor:
    generator = torch.Generator().manual_seed(sum(shape))
    return (torch.randn(shape, generator=generator, device="cpu") / 4).to(device, dtype)


def weight(
    format: WeightFormat | None, dtype: torch.dtype, device: torch.device, seed: int, *shape: int
) -> Weight:
    rng = torch.Generator().manual_seed(seed)
    drawn = random_weight(rng, format, dtype, shape, std=0.25)
    return drawn.to(device) if isinstance(drawn, Tensor) else drawn.map(lambda t: t.to(device))


def depth(spec: Weighted) -> int:
    """Has whole groups of scales and a part of one."""
    return 2 * min(max(max(one.group, one.block) if one else 32 for one in spec.formats), 512) + 3


def full_pages(layout: KvLayout, device: torch.device, tokens: int = _LEAST_SLOTS) -> Tensor:
    blocks = max(_LEAST_BLOCKS, -(-tokens // layout.block_size))
    slots = torch.arange(blocks * layout.block_size, device=device)
    key, value = random(layout.dtype, device, 2, len(slots), layout.kv_heads, layout.head_dim)
    pages = torch.zeros(blocks, layout.page_bytes, dtype=torch.uint8, device=device)
    layout.write(pages, key, value, slots)
    return pages


def full_latent_pages(
    layout: LatentLayout, device: torch.device, tokens: int = _LEAST_SLOTS
) -> Tensor:
    blocks = -(-tokens // layout.block_size)
    slots = torch.arange(blocks * layout.block_size, device=device)
    pages = torch.zeros(blocks, layout.page_bytes, dtype=torch.uint8, device=device)
    layout.write(pages, random(layout.dtype, device, len(slots), layout.head_dim), slots)
    return pages


def two_sequences(pages: Tensor) -> dict[str, Any]:
    blocks = torch.arange(len(pages), dtype=torch.int32, device=pages.device)
    return {
        "pages": pages,
        "block_tables": torch.stack([blocks, blocks.flip(0)]),
        "seq_lens": blocks.new_tensor(LENGTHS),
        "query_lens": blocks.new_tensor(QUERIES),
    }


def of_any_layer(spec: KvSpec, **sizes: Any) -> KvSpec:
    """A layer's scales and heads make no difference to the code that runs."""
    format = spec.layout.format.scaled(0.5, 1.5)
    return replace(spec, layout=replace(spec.layout, kv_heads=2, format=format, **sizes))


def small_caches(spec: KvSpec) -> list[KvSpec]:
    return [of_any_layer(spec, block_size=16, head_dim=size) for size in _HEAD_DIMS]


def two_runs(device: torch.device, *state: int) -> dict[str, Tensor]:
    """A decode in its own slot, and a prefill from nothing that leaves a snapshot midway."""
    saves = torch.tensor([1, -1, 3, -1, -1, 0], device=device)
    return {
        "states": random(torch.float32, device, 4, *state),
        "loads": saves.new_tensor([1, -1], dtype=torch.int32),
        "saves": saves,
        "query_lens": saves.new_tensor([1, len(saves) - 1], dtype=torch.int32),
    }
