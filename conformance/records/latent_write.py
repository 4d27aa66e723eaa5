"""The write of latents.

The whole pool must have the bytes that `LatentLayout.write` leaves, but that an fp8 code that is
NaN may be any NaN.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ...ops.op import Arguments
from ...reference.formats.latent_layout import LatentLayout
from ...reference.ops.latent_attention import LatentWriteSpec
from ..harness import real_sizes as real
from ..harness.budget import Expected
from ..harness.record import Case, Tensors
from .kv_write import with_its_nans
from .shared.layouts import CacheRecord, awkward_vectors, latents, poisoned_pages
from .shared.values import around


@dataclass(frozen=True)
class LatentWriteCase(Case):
    layout: LatentLayout
    tokens: int
    #: Whether its pages lie far into a large pool, so that slots and offsets are large.
    far: bool = False


class LatentWriteRecord(CacheRecord[LatentWriteCase]):
    op = "latent_write"

    def cases(self) -> Iterator[LatentWriteCase]:
        for layout in latents(32, 128, 16):
            yield from (LatentWriteCase(layout, tokens) for tokens in (0, *around(16), 70))
        for sizes in ((32, 512, 64), (1, 1, 2), (5, 7, 6), (17, 33, 32)):
            yield from (LatentWriteCase(layout, 50, strided=True) for layout in latents(*sizes))

    def large_cases(self) -> dict[str, LatentWriteCase]:
        return {
            "tokens": LatentWriteCase(latents(16, 8, 8)[0], real.TOKENS),
            "head size": LatentWriteCase(latents(16, real.HEAD_DIM, 64)[0], 21),
        }

    def far_cases(self) -> dict[str, LatentWriteCase]:
        layout = latents(16, 32, 32)[0]
        return {
            "slot index": LatentWriteCase(layout, 21, far=True),
            "row offset": LatentWriteCase(layout, 3, spread=True),
        }

    def inputs(self, case: LatentWriteCase, rng: torch.Generator) -> Tensors:
        layout, blocks = case.layout, case.tokens // case.layout.block_size + 2
        slots = torch.randperm(blocks * layout.block_size, generator=rng)[: case.tokens]
        slots[16::7] = -1
        latent = awkward_vectors(rng, layout, case.tokens)[:, 0]
        return {"latent": latent, "slots": slots, "pages": poisoned_pages(layout, blocks)}

    def case_of(self, spec: LatentWriteSpec, call: Arguments) -> LatentWriteCase:
        return LatentWriteCase(spec.layout, len(call["slots"]))

    def expected(self, case: LatentWriteCase, inputs: Tensors) -> dict[str, Expected]:
        pages, slots = inputs["pages"].clone(), inputs["slots"]
        case.layout.write(pages, inputs["latent"], slots)
        return {"pages": _Pages(pages, layout=case.layout, slots=slots[slots >= 0])}


@dataclass(frozen=True, kw_only=True)
class _Pages(Expected):
    layout: LatentLayout
    slots: Tensor

    def used(self, actual: Tensor) -> Tensor:
        layout, pages = self.layout, self.value.clone()
        where = self.slots // layout.block_size, self.slots % layout.block_size
        ours, its = layout.codes(pages), layout.codes(actual)
        ours[where] = with_its_nans(layout.key, ours[where], its[where])
        return Expected(pages).used(actual)


RECORD = LatentWriteRecord()
