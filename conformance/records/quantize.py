"""Conversion to a quantized format. The reference fixes every fp32 operation, so a kernel must give
its bits; there are no near ties. tests/reference/ checks the reference itself.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import torch

from ...ops.definitions import QuantizeKernel
from ...ops.op import Arguments, Bound
from ...reference.ops.quantize import CONVERSIONS, QuantizeSpec, quantize
from ..harness import real_sizes as real
from ..harness.budget import Expected
from ..harness.buffers import Buffers
from ..harness.record import Case, Record, Tensors
from .shared.values import DTYPES, around

_CHECKED_ROWS = 64


@dataclass(frozen=True)
class QuantizeCase(Case):
    quantization: str
    dtype: torch.dtype
    rows: int
    width: int
    values: Literal["normal", "awkward"] = "normal"


class QuantizeRecord(Record[QuantizeCase]):
    op = "quantize"
    per_token = ("weight",)

    def cases(self) -> Iterator[QuantizeCase]:
        for name, format in CONVERSIONS.items():
            case = partial(QuantizeCase, name)
            for width in around(format.group):
                yield case(torch.bfloat16, 3, width, strided=True)
            for dtype in DTYPES:
                yield case(dtype, 70, 300, "awkward")

    def large_cases(self) -> dict[str, QuantizeCase]:
        case = partial(QuantizeCase, "int8", torch.bfloat16)
        return {"rows": case(real.VOCABULARY, 32), "width": case(3, real.INTERMEDIATE)}

    def far_cases(self) -> dict[str, QuantizeCase]:
        return {"row offset": QuantizeCase("int8", torch.bfloat16, 3, 128, spread=True)}

    def in_each_format(self, case: QuantizeCase) -> Iterator[QuantizeCase]:
        """MXFP4 first, on which the reference spends the least."""
        return (replace(case, quantization=name) for name in sorted(CONVERSIONS, reverse=True))

    def spec(self, case: QuantizeCase) -> QuantizeSpec:
        return QuantizeSpec(case.quantization)

    def inputs(self, case: QuantizeCase, rng: torch.Generator) -> Tensors:
        w = torch.randn(case.rows, case.width, generator=rng)
        if case.values == "awkward":
            limits = torch.finfo(case.dtype)
            w[0::10] = w[0::10].tanh() * limits.max
            w[1::10] *= limits.tiny
            w[2::10] = 0
            w[3::10] = w[3::10, :1]  # constant
            w[4::10] = (w[4::10] * 4).round().clamp(-8, 8) / 2  # ties, and extremes of both signs
            w[5::10] = w[5::10] ** 9  # many binades
            w[6::10] *= 2.0**-101  # around the largest that counts as zero
        return {"weight": w.to(case.dtype)}

    def bind(
        self, kernel: QuantizeKernel, case: QuantizeCase, inputs: Tensors, buffers: Buffers
    ) -> Bound:
        format, rows = CONVERSIONS[case.quantization], len(inputs["weight"])
        codes = buffers.output("codes", (rows, format.code_bytes(case.width)), torch.uint8)
        scales = buffers.output("scales", (rows, format.groups(case.width)), format.scale_dtype)
        return self.bind_with(kernel, case, inputs, buffers, codes=codes, scales=scales)

    def case_of(self, spec: QuantizeSpec, call: Arguments) -> QuantizeCase:
        return QuantizeCase(spec.quantization, call["weight"].dtype, *call["weight"].shape)

    def narrowed(self, call: Arguments) -> Arguments:
        """Some rows, and the last: the reference would take many minutes over a model."""
        last = len(call["weight"]) - 1
        step = last // _CHECKED_ROWS + 1
        return {name: tensor[last % step :: step] for name, tensor in call.items()}

    def expected(self, case: QuantizeCase, inputs: Tensors) -> dict[str, Expected]:
        weight = quantize(inputs["weight"], case.quantization)
        return {"codes": Expected(weight.codes), "scales": Expected(weight.scales)}


RECORD = QuantizeRecord()
