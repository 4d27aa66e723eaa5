from collections.abc import Iterator
from typing import Annotated

import torch
from torch import Tensor

from ...reference.ops.add import AddSpec, add
from ..op import Arguments, Bound, Implementation, Op, Reads, Updates, Writes
from ..small_cases import TOKENS, random

__all__ = ["AddKernel", "AddSpec"]


class AddKernel(Implementation):
    spec: AddSpec

    def bind(
        self,
        x: Annotated[Tensor, Reads("tokens width", strided=True)],
        total: Annotated[Tensor, Updates("tokens width", ("dtype", torch.float32), strided=True)],
        out: Annotated[Tensor | None, Writes("tokens width", strided=True)] = None,
        scale: float = 1.0,
        gain: float = 1.0,
    ) -> Bound:
        """`out` gets a copy of the new total."""

        def call() -> None:
            total.copy_(add(x, total, scale, gain))
            if out is not None:
                out.copy_(total)

        return call


class AddOp(Op):
    reference = AddKernel

    def small_case(
        self, kernel: AddKernel, spec: AddSpec, device: torch.device
    ) -> Iterator[Arguments]:
        x, total = random(spec.dtype, device, TOKENS, 2, spec.width).unbind(1)
        yield {"x": x, "total": total.to(torch.float32, copy=True), "scale": 2.0, "gain": 0.5}
        yield {"x": x, "total": total, "out": None}
