from collections.abc import Iterator
from typing import Annotated

import torch
from torch import Tensor

from ...reference.ops.gate import GateSpec, gated
from ..op import Arguments, Bound, Implementation, Op, Reads, Updates
from ..small_cases import TOKENS, random

__all__ = ["GateKernel", "GateSpec"]


class GateKernel(Implementation):
    spec: GateSpec

    def bind(
        self,
        x: Annotated[Tensor, Updates("tokens width", strided=True)],
        gate: Annotated[Tensor, Reads("tokens width", strided=True)],
    ) -> Bound:
        return lambda: x.copy_(gated(x, gate, self.spec.gelu))


class GateOp(Op):
    reference = GateKernel

    def small_case(
        self, kernel: GateKernel, spec: GateSpec, device: torch.device
    ) -> Iterator[Arguments]:
        x, gate = (8 * random(spec.dtype, device, TOKENS, 2, spec.width)).unbind(1)
        yield {"x": x, "gate": gate}
