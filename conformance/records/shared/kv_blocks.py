"""What the records of the ops that move whole blocks share.

Those ops move bytes and never read them, so their pages are random bytes and they have no budget.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ....ops.op import Arguments
from ....reference.formats.kv_layout import KvLayout
from ....reference.ops.attention import KvSpec
from ...harness import real_sizes as real
from ...harness.record import Case, Tensors
from .layouts import CacheRecord, plain, quantized, usual


@dataclass(frozen=True)
class BlocksCase(Case):
    layout: KvLayout
    count: int
    #: Whether its pages lie far into a large pool, so that block ids, slots and offsets are large.
    far: bool = False


class BlocksRecord(CacheRecord[BlocksCase]):
    def cases(self) -> Iterator[BlocksCase]:
        for count in (0, 1, 2):
            yield BlocksCase(plain(16, 1, 8)[0], count)
        aligned = (16, 4, 64), (32, 3, 80), (16, 2, 256)
        for geometry in (*aligned, (1, 1, 1), (5, 3, 7), (17, 2, 33), (48, 1, 96)):
            for layout in (*plain(*geometry), *quantized(*geometry, torch.bfloat16)):
                yield BlocksCase(layout, 5, strided=geometry not in aligned)

    def large_cases(self) -> dict[str, BlocksCase]:
        return {
            "blocks": BlocksCase(usual(head_dim=8), real.CONTEXT // 16),
            "heads": BlocksCase(usual(kv_heads=real.HEADS), 3),
            "head size": BlocksCase(usual(head_dim=real.HEAD_DIM), 3),
            "block size": BlocksCase(usual(real.BLOCK_SIZE), 3),
        }

    def far_cases(self) -> dict[str, BlocksCase]:
        return {"block index": BlocksCase(usual(), 5, far=True)}

    def case_of(self, spec: KvSpec, call: Arguments) -> BlocksCase:
        return BlocksCase(spec.layout, len(call["blocks" if "blocks" in call else "sources"]))

    def inputs(self, case: BlocksCase, rng: torch.Generator) -> Tensors:
        """Sources and targets have none in common, and each has a -1 if it is long enough."""
        layout, total = case.layout, 2 * case.count + 1
        blocks, others = (total - 1 - torch.randperm(total - 1, generator=rng)).view(2, case.count)
        blocks[3:4], others[4:5], blocks[1:2] = -1, -1, 0
        shape = case.count, layout.block_size, layout.kv_heads, layout.slot_bytes
        return {
            "pages": torch.randint(256, (total, layout.page_bytes), generator=rng).byte(),
            "token_major": torch.randint(256, shape, generator=rng).byte(),
            "blocks": blocks,
            "sources": blocks,
            "targets": others,
        }


def offsets_in_page(layout: KvLayout) -> Tensor:
    """Where each byte of a token-major block lies in a page, derived without the reference."""
    size, unit = layout.block_size, max(1, layout.key.bits // 8)
    key, value = (codec.code_bytes(layout.head_dim) for codec in (layout.key, layout.value))
    if layout.key.name in ("uniform8", "rotated4") and key % 4 == 0:
        unit = 4
    token, head, byte = torch.meshgrid(
        *map(torch.arange, (size, layout.kv_heads, layout.slot_bytes)), indexing="ij"
    )
    in_key = (byte // unit * size + token) * unit + byte % unit
    in_value = size * key + token * value + byte - key
    rest = byte - key - value
    in_parameters = size * (key + value) + (rest // 2 * size + token) * 2 + rest % 2
    in_head = in_key.where(byte < key, in_value.where(rest < 0, in_parameters))
    return head * size * layout.slot_bytes + in_head
