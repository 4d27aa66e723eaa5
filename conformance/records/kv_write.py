"""The KV write.

There is no budget: the whole pool must have the bytes that `KvLayout.write` leaves, so a slot that
was not named must be as it was.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from ...ops.interfaces import Bound, KvWriteKernel
from ...reference.attention import KvWriteSpec
from ...reference.kv_layout import KvLayout
from ..budget import Expected
from ..buffers import Buffers
from ..layouts import layouts, poisoned_pages
from ..record import Case, Record, Tensors
from ..values import activations, around


@dataclass(frozen=True)
class KvWriteCase(Case):
    layout: KvLayout
    tokens: int
    #: Whether every third slot is -1.
    skips: bool = False
    extreme: bool = False


class KvWriteRecord(Record[KvWriteCase]):
    op = "kv_write"

    def cases(self) -> Iterator[KvWriteCase]:
        for layout in layouts(16, 4, 64):
            for tokens in (0, *around(16), 70):  # the last is enough to be shared between threads
                yield KvWriteCase(layout, tokens, strided=tokens % 2 == 1)
            yield KvWriteCase(layout, 1, skips=True)
            yield KvWriteCase(layout, 40, skips=True)
            yield KvWriteCase(layout, 12, extreme=True)
        for geometry in ((1, 1, 1), (5, 3, 7), (15, 1, 17), (17, 2, 15), (32, 2, 80), (48, 1, 96)):
            for layout in layouts(*geometry):
                yield KvWriteCase(layout, 21, skips=True, strided=True)

    def spec(self, case: KvWriteCase) -> KvWriteSpec:
        return KvWriteSpec(case.layout)

    def inputs(self, case: KvWriteCase, rng: torch.Generator) -> Tensors:
        layout = case.layout
        blocks = case.tokens // layout.block_size + 2
        last = blocks * layout.block_size - 1
        slots = torch.randperm(last, generator=rng)[: case.tokens]
        slots[-1:] = last
        if case.skips:
            slots[::3] = -1
        shape = case.tokens, layout.kv_heads, layout.head_dim
        return {
            "key": activations(rng, layout.dtype, *shape, extreme=case.extreme),
            "value": activations(rng, layout.dtype, *shape, extreme=case.extreme),
            "slots": slots,
            "pages": poisoned_pages(layout, blocks),
        }

    def bind(
        self, kernel: KvWriteKernel, case: KvWriteCase, inputs: Tensors, buffers: Buffers
    ) -> Bound:
        key = buffers.input("key", inputs["key"], rows=True)
        value = buffers.input("value", inputs["value"], rows=case.tokens > 20)  # strides may differ
        slots = buffers.input("slots", inputs["slots"])
        return kernel.bind(key, value, slots, buffers.updated("pages", inputs["pages"]))

    def expected(self, case: KvWriteCase, inputs: Tensors) -> dict[str, Expected]:
        pages = inputs["pages"].clone()
        case.layout.write(pages, inputs["key"], inputs["value"], inputs["slots"])
        return {"pages": Expected(pages)}


RECORD = KvWriteRecord()
