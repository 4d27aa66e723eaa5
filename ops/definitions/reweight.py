from collections.abc import Iterator
from typing import Annotated

import torch
from torch import Tensor

from ...reference.ops.reweight import ReweightSpec, reweight
from ..op import Arguments, Bound, Implementation, Op, Reads, Updates
from ..small_cases import TOKENS, random

__all__ = ["ReweightKernel", "ReweightSpec"]


class ReweightKernel(Implementation):
    spec: ReweightSpec

    def bind(
        self,
        ids: Annotated[Tensor, Reads("tokens top_k", torch.int32)],
        weights: Annotated[Tensor, Updates("tokens top_k", torch.float32)],
        gains: Annotated[Tensor, Reads("experts", torch.float32)],
    ) -> Bound:
        return lambda: weights.copy_(reweight(ids, weights, gains))


class ReweightOp(Op):
    reference = ReweightKernel

    def small_case(
        self, kernel: ReweightKernel, spec: ReweightSpec, device: torch.device
    ) -> Iterator[Arguments]:
        ids = torch.arange(2 * TOKENS, dtype=torch.int32, device=device).view(-1, 2)
        yield {
            "ids": ids % (spec.experts + 1) - 1,
            "weights": random(torch.float32, device, TOKENS, 2),
            "gains": 4 * random(torch.float32, device, spec.experts),
        }
