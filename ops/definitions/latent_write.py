from collections.abc import Iterator
from typing import Annotated

import torch
from torch import Tensor

from ...reference.ops.latent_attention import LatentWriteSpec
from ..op import Arguments, Bound, Implementation, Op, Reads, Updates
from ..small_cases import SLOTS, full_latent_pages, random

__all__ = ["LatentWriteKernel", "LatentWriteSpec"]


class LatentWriteKernel(Implementation):
    spec: LatentWriteSpec

    def bind(
        self,
        latent: Annotated[Tensor, Reads("tokens layout.head_dim", strided=True)],
        slots: Annotated[
            Tensor, Reads("tokens", torch.int64, into="pages", per="layout.block_size")
        ],
        pages: Annotated[Tensor, Updates("pool layout.page_bytes", torch.uint8, strided=True)],
    ) -> Bound:
        return lambda: self.spec.layout.write(pages, latent, slots)


class LatentWriteOp(Op):
    reference = LatentWriteKernel

    def small_case(
        self, kernel: LatentWriteKernel, spec: LatentWriteSpec, device: torch.device
    ) -> Iterator[Arguments]:
        yield {
            "latent": 4 * random(spec.dtype, device, len(SLOTS), spec.layout.head_dim),
            "slots": torch.tensor(SLOTS, device=device),
            "pages": full_latent_pages(spec.layout, device),
        }
