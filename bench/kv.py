"""Large KV writes and decode attention in each format, as shares of the device's copy bandwidth.

Every rate counts the bytes read and the bytes written, the copy's included.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from ..ops.catalog import select
from ..ops.checks import usable_device
from ..ops.layers.kv_cache import allocate_pages
from ..reference.formats.kv_formats import KV_FORMATS
from ..reference.formats.kv_layout import KvLayout
from ..reference.ops.attention import AttentionSpec, KvWriteSpec
from ..registry import Kernel
from .timing import TARGET_SHARE, copy_bandwidth, seconds_each, verdict

_BLOCK_SIZE, _KV_HEADS, _HEADS, _HEAD_DIM, _DTYPE = 16, 8, 32, 128, torch.bfloat16


@dataclass(frozen=True)
class Sizes:
    seqs: int
    #: Tokens in each sequence; a multiple of the block size.
    context: int
    #: Calls in each timing, so that the wait for the device is a small part of it.
    calls: int
    timings: int = 5


#: The smallest format's pages are 200 MiB, well beyond an H100's L2 cache.
GPU_SIZES = Sizes(seqs=64, context=4096, calls=20)
CPU_SIZES = Sizes(seqs=8, context=4096, calls=1)


def run(device: str | torch.device, sizes: Sizes | None = None) -> list[dict[str, Any]]:
    """A row for each format and op, on the kernel that the registry picks."""
    device = usable_device(device)
    sizes = sizes or (GPU_SIZES if device.type == "cuda" else CPU_SIZES)
    shape = 2, sizes.seqs * sizes.context, _KV_HEADS, _HEAD_DIM
    generator = torch.Generator(device).manual_seed(0)
    vectors = torch.randn(shape, generator=generator, dtype=_DTYPE, device=device)
    ceiling = copy_bandwidth(vectors, sizes.calls, sizes.timings)
    rows = []
    for kv_format in KV_FORMATS.values():
        layout = KvLayout(_BLOCK_SIZE, _KV_HEADS, _HEAD_DIM, _DTYPE, kv_format)
        for work, kernel, nbytes, call in _workloads(layout, vectors, sizes):
            seconds = seconds_each([call] * sizes.calls, device, sizes.timings, kernel.backend)
            rows.append(
                {
                    "format": kv_format.name,
                    "workload": work,
                    "kernel": kernel.name,
                    "bytes": nbytes,
                    "seconds": seconds,
                    "copy_bytes_per_second": ceiling,
                    "share": nbytes / seconds / ceiling,
                    "target": TARGET_SHARE if device.type == "cuda" else None,
                }
            )
    return rows


def format(rows: list[dict[str, Any]]) -> str:
    lines = [
        f"Copy bandwidth: {rows[0]['copy_bytes_per_second'] / 1e9:,.1f} GB/s",
        f"{'format':<20}{'workload':<18}{'kernel':<12}{'GB/s':>9}{'of copy':>9}",
    ]
    for row in rows:
        rate = row["bytes"] / row["seconds"] / 1e9
        lines.append(
            f"{row['format']:<20}{row['workload']:<18}{row['kernel']:<12}"
            f"{rate:>9,.1f}{row['share']:>9.0%}{verdict(row['share'], row['target'])}"
        )
    return "\n".join(lines)


def _workloads(
    layout: KvLayout, vectors: torch.Tensor, sizes: Sizes
) -> Iterator[tuple[str, Kernel, int, Callable[[], object]]]:
    """The write comes first, and fills the pages that attention reads. Blocks are shuffled."""
    device, blocks = vectors.device, vectors.shape[1] // _BLOCK_SIZE
    pages = allocate_pages(blocks, layout.page_bytes, device)
    order = torch.randperm(blocks, generator=torch.Generator().manual_seed(0)).to(device)
    slots = (order[:, None] * _BLOCK_SIZE + torch.arange(_BLOCK_SIZE, device=device)).flatten()
    kernel = select(KvWriteSpec(layout), device).require()
    call = kernel.factory(KvWriteSpec(layout), device).bind(*vectors, slots, pages)
    yield "write", kernel, vectors.nbytes + pages.nbytes, call

    query = vectors[0, : sizes.seqs].repeat(1, _HEADS // _KV_HEADS, 1)
    ones = torch.ones(sizes.seqs, dtype=torch.int32, device=device)
    cached = pages, order.int().view(sizes.seqs, -1), ones * sizes.context, ones
    kernel = select(AttentionSpec(layout), device).require()
    attention = kernel.factory(AttentionSpec(layout), device)
    call = attention.bind(query, *cached, torch.empty_like(query), _HEAD_DIM**-0.5)
    yield "decode attention", kernel, pages.nbytes + 2 * query.nbytes, call
