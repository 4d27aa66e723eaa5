"""The self-checks of the KV layout ops. Each tries the caller's format, on two geometries."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..reference.attention import KvWriteSpec
from ..reference.kv_formats import KV_FORMATS
from ..reference.kv_layout import KvLayout
from ..reference.kv_moves import KvCopySpec, KvExportSpec, KvGatherSpec, KvImportSpec

_BLOCKS, _BLOCK_SIZE, _HEADS = 4, 16, 2
_HEAD_DIMS = 64, 20  # one that fills whole words, and one that does not

_Factory = Callable[[Any, torch.device], Any]


class _Cache:
    """Full pages, and a run of slots that is followed by scattered ones."""

    def __init__(self, layout: KvLayout, device: torch.device) -> None:
        self.layout, self.device = layout, device
        shape = 2, _BLOCKS * _BLOCK_SIZE, _HEADS, layout.head_dim
        values = torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu")
        self.key, self.value = values.to(device, layout.dtype)
        self.pages = torch.zeros(_BLOCKS, layout.page_bytes, dtype=torch.uint8, device=device)
        layout.write(self.pages, self.key, self.value, self.indices(*range(shape[1])))
        self.slots = self.indices(*range(16, 48), 3, -1, 60, 0, 9)

    def indices(self, *values: int) -> Tensor:
        return torch.tensor(values, device=self.device)

    def token_major(self, blocks: int) -> Tensor:
        shape = blocks, _BLOCK_SIZE, _HEADS, self.layout.slot_bytes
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


def _in_both_geometries(
    trial: Callable[[_Factory, _Cache], Tensor],
    factory: _Factory,
    variant: tuple[torch.dtype, str],
    device: torch.device,
) -> Tensor:
    dtype, kv_format = variant[0], KV_FORMATS[variant[1]].scaled(0.5, 1.5)
    layouts = [KvLayout(_BLOCK_SIZE, _HEADS, dim, dtype, kv_format) for dim in _HEAD_DIMS]
    return torch.cat([trial(factory, _Cache(each, device)).double().flatten() for each in layouts])


KV_TRIALS = {
    "kv_write": partial(_in_both_geometries, _write),
    "kv_gather": partial(_in_both_geometries, _gather),
    "kv_copy": partial(_in_both_geometries, _copy),
    "kv_export": partial(_in_both_geometries, _export),
    "kv_import": partial(_in_both_geometries, _import),
}
