from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated

import torch
from torch import Tensor

from ...reference.ops.softcap import SoftcapSpec, softcap
from ..op import Arguments, Bound, Implementation, Op, Updates
from ..small_cases import TOKENS, random

__all__ = ["SoftcapKernel", "SoftcapSpec"]


class SoftcapKernel(Implementation):
    spec: SoftcapSpec

    def bind(
        self, x: Annotated[Tensor, Updates("rows width", torch.float32, strided=True)], cap: float
    ) -> Bound:
        return lambda: x.copy_(softcap(x, cap))


class SoftcapOp(Op):
    reference = SoftcapKernel

    def stand_ins(self, spec: SoftcapSpec) -> list[SoftcapSpec]:
        return [replace(spec, width=4099)]

    def small_case(
        self, kernel: SoftcapKernel, spec: SoftcapSpec, device: torch.device
    ) -> Iterator[Arguments]:
        yield {"x": 16 * random(torch.float32, device, TOKENS, spec.width), "cap": 3.0}
