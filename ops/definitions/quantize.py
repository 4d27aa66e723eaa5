from collections.abc import Iterator
from typing import Annotated

import torch
from torch import Tensor

from ...reference.formats.weight_formats import QuantizedWeight
from ...reference.ops.quantize import CONVERSIONS, QuantizeSpec, quantize
from ..op import Arguments, Bound, Implementation, Op, Reads, Writes
from ..small_cases import random

__all__ = ["QuantizeKernel", "QuantizeSpec"]

_DTYPES = torch.bfloat16, torch.float16, torch.float32


class QuantizeKernel(Implementation):
    spec: QuantizeSpec

    def bind(
        self,
        weight: Annotated[Tensor, Reads("rows width", _DTYPES, strided=True)],
        codes: Annotated[Tensor, Writes("rows bytes", torch.uint8)],
        scales: Annotated[Tensor, Writes("rows groups", (torch.bfloat16, torch.uint8))],
    ) -> Bound:
        """Fills the parts of a `QuantizedWeight` from a finite weight."""

        def call() -> None:
            codes[:], scales[:] = quantize(weight, self.spec.quantization).parts

        return call


class QuantizeOp(Op):
    reference = QuantizeKernel

    def small_case(
        self, kernel: QuantizeKernel, spec: QuantizeSpec, device: torch.device
    ) -> Iterator[Arguments]:
        """A whole group and a part of one, from each dtype that weights come in."""
        format = CONVERSIONS[spec.quantization]
        shape = 3, format.group + 3
        for dtype in _DTYPES:
            codes, scales = map(
                torch.zeros_like, QuantizedWeight.empty(format, shape, device).parts
            )
            yield {"weight": random(dtype, device, *shape), "codes": codes, "scales": scales}

    def run(
        self, kernel: QuantizeKernel, spec: QuantizeSpec, arguments: Arguments
    ) -> dict[str, Tensor]:
        """As bytes, since the scales must be exact too."""
        outputs = super().run(kernel, spec, arguments)
        return {name: output.view(torch.uint8) for name, output in outputs.items()}
