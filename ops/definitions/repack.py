from collections.abc import Iterator
from typing import Annotated

import torch
from torch import Tensor

from ...reference.ops.repack import BLOCK_LAYOUTS, RepackSpec, repack
from ..op import Arguments, Bound, Implementation, Op, Reads, Writes
from ..small_cases import TOKENS

__all__ = ["RepackKernel", "RepackSpec"]


class RepackKernel(Implementation):
    spec: RepackSpec

    def bind(
        self,
        blocks: Annotated[Tensor, Reads("count block_bytes", torch.uint8)],
        codes: Annotated[Tensor, Writes("count code_bytes", torch.uint8)],
    ) -> Bound:
        """Fills the codes of a `QuantizedWeight` from a GGUF file's blocks."""
        return lambda: codes.copy_(repack(blocks, BLOCK_LAYOUTS[self.spec.type]))


class RepackOp(Op):
    reference = RepackKernel
    in_models = False

    def small_case(
        self, kernel: RepackKernel, spec: RepackSpec, device: torch.device
    ) -> Iterator[Arguments]:
        shape, rng = (TOKENS, spec.block_bytes), torch.Generator().manual_seed(0)
        yield {
            "blocks": torch.randint(256, shape, generator=rng, device="cpu").to(device, torch.uint8)
        }
