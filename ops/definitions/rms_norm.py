from collections.abc import Iterator
from typing import Annotated

import torch
from torch import Tensor

from ...reference.ops.rms_norm import RmsNormSpec, rms_norm
from ..op import Arguments, Bound, Implementation, Op, Reads, Updates, Writes
from ..small_cases import TOKENS, random

__all__ = ["RmsNormKernel", "RmsNormSpec"]


class RmsNormKernel(Implementation):
    spec: RmsNormSpec

    def bind(
        self,
        x: Annotated[Tensor, Reads("tokens groups width", strided=True)],
        weight: Annotated[Tensor, Reads("width", torch.float32)],
        out: Annotated[Tensor, Writes("tokens groups width", strided=True)],
        residual: Annotated[Tensor | None, Updates("tokens groups width", torch.float32)] = None,
        scale: float = 1.0,
    ) -> Bound:
        """`out` may be `x`."""
        return lambda: out.copy_(rms_norm(x, weight, self.spec.eps, residual, scale))


class RmsNormOp(Op):
    reference = RmsNormKernel

    def small_case(
        self, kernel: RmsNormKernel, spec: RmsNormSpec, device: torch.device
    ) -> Iterator[Arguments]:
        """Into a residual, and then in place and in groups."""
        gain = 4 * random(torch.float32, device, spec.width)
        one, two = (4 * random(spec.dtype, device, TOKENS, 3, spec.width)).tensor_split([1], dim=1)
        residual = 4 * random(torch.float32, device, *one.shape)
        yield {"x": one, "weight": gain, "residual": residual, "scale": 0.5}
        yield {"x": two, "weight": gain, "out": two}
