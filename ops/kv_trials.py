"""The self-checks of the KV layout ops."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..reference.formats.kv_layout import KvLayout
from ..reference.ops.attention import KvSpec, KvWriteSpec
from ..reference.ops.kv_moves import KvCopySpec, KvExportSpec, KvGatherSpec, KvImportSpec

_LEAST_BLOCKS, _LEAST_SLOTS = 4, 64

_Factory = Callable[[Any, torch.device], Any]


class _Cache:
    """Full pages, and a run of slots that is followed by scattered ones."""

    def __init__(self, layout: KvLayout, device: torch.device) -> None:
        self.layout, self.device = layout, device
        blocks = max(_LEAST_BLOCKS, -(-_LEAST_SLOTS // layout.block_size))
        shape = 2, blocks * layout.block_size, layout.kv_heads, layout.head_dim
        values = torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu")
        self.key, self.value = values.to(device, layout.dtype)
        self.pages = torch.zeros(blocks, layout.page_bytes, dtype=torch.uint8, device=device)
        layout.write(self.pages, self.key, self.value, self.indices(*range(shape[1])))
        self.slots = self.indices(*range(16, 48), 3, -1, 60, 0, 9)

    def indices(self, *values: int) -> Tensor:
        return torch.tensor(values, device=self.device)

    def token_major(self, blocks: int) -> Tensor:
        shape = blocks, self.layout.block_size, self.layout.kv_heads, self.layout.slot_bytes
        return self.pages[:blocks].clone().view(shape)


def _write(factory: _Factory, c: _Cache) -> Tensor:
    kernel, count = factory(KvWriteSpec(c.layout), c.device), len(c.slots)
    kernel.bind(c.key[:count], c.value[:count], c.slots, c.pages)()
    everything = c.layout.read(c.pages, c.indices(*range(len(c.key))))
    return torch.stack([part.double() for part in everything])


def _gather(factory: _Factory, c: _Cache) -> Tensor:
    out: Tensor = c.key.new_ones(2, len(c.slots), *c.key.shape[1:])
    factory(KvGatherSpec(c.layout), c.device).bind(c.pages, c.slots, *out)()
    return out


def _copy(factory: _Factory, c: _Cache) -> Tensor:
    pairs = c.indices(3, -1, 0), c.indices(1, 0, 2)
    factory(KvCopySpec(c.layout), c.device).bind(c.pages, *pairs)()
    return c.pages


def _export(factory: _Factory, c: _Cache) -> Tensor:
    out = c.token_major(3)
    factory(KvExportSpec(c.layout), c.device).bind(c.pages, c.indices(3, 0, -1), out)()
    return out


def _import(factory: _Factory, c: _Cache) -> Tensor:
    factory(KvImportSpec(c.layout), c.device).bind(c.pages, c.indices(3, 0, -1), c.token_major(3))()
    return c.pages


def _on_a_cache(
    trial: Callable[[_Factory, _Cache], Tensor],
    factory: _Factory,
    spec: KvSpec,
    device: torch.device,
) -> Tensor:
    return trial(factory, _Cache(spec.layout, device))


KV_TRIALS = {
    "kv_write": partial(_on_a_cache, _write),
    "kv_gather": partial(_on_a_cache, _gather),
    "kv_copy": partial(_on_a_cache, _copy),
    "kv_export": partial(_on_a_cache, _export),
    "kv_import": partial(_on_a_cache, _import),
}
