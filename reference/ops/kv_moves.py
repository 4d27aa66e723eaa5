"""Moving what a KV cache holds: out as vectors, between its blocks, and to and from other caches.

Everywhere an index of -1 is padding: it writes nothing, and reads as zeros. Pages are head-major
(see `KvLayout`). Token-major blocks are uint8 [blocks, block_size, kv_heads, slot_bytes], where a
slot is the key's codes, the value's codes and the parameters. Converting changes no code.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from ..formats.kv_layout import KvLayout
from .attention import KvSpec


@dataclass(frozen=True)
class KvGatherSpec(KvSpec):
    op: ClassVar[str] = "kv_gather"


@dataclass(frozen=True)
class KvCopySpec(KvSpec):
    op: ClassVar[str] = "kv_copy"


@dataclass(frozen=True)
class KvExportSpec(KvSpec):
    op: ClassVar[str] = "kv_export"


@dataclass(frozen=True)
class KvImportSpec(KvSpec):
    op: ClassVar[str] = "kv_import"


def gather(layout: KvLayout, pages: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
    """The keys and values in `slots`, each [tokens, kv_heads, head_dim] in the layout's dtype.

    Quantized ones are rounded once, and saturate.
    """
    largest = torch.finfo(layout.dtype).max

    def rounded(x: Tensor) -> Tensor:
        x = x.clamp(-largest, largest).to(layout.dtype) if layout.format.quantized else x
        return x.masked_fill(slots[:, None, None] < 0, 0)

    key, value = layout.read(pages, slots.clamp(min=0))
    return rounded(key), rounded(value)


def copy_blocks(pages: Tensor, sources: Tensor, targets: Tensor) -> None:
    """No target may repeat or be a source. A pair with a -1 is skipped."""
    used = (sources >= 0) & (targets >= 0)
    pages[targets[used]] = pages[sources[used]]


def export_blocks(layout: KvLayout, pages: Tensor, blocks: Tensor) -> Tensor:
    """These blocks, token-major."""
    chosen = pages[blocks.clamp(min=0)].masked_fill(blocks[:, None] < 0, 0)
    return torch.cat([field.flatten(-2) for field in layout.fields(chosen)], dim=-1)


def import_blocks(layout: KvLayout, pages: Tensor, blocks: Tensor, token_major: Tensor) -> None:
    """Overwrites these blocks, which must not repeat."""
    used, fields = blocks >= 0, layout.fields(pages)
    parts = token_major[used].split([f.shape[-2] * f.shape[-1] for f in fields], dim=-1)
    for field, part in zip(fields, parts, strict=True):
        field[blocks[used]] = part.unflatten(-1, field.shape[-2:])
