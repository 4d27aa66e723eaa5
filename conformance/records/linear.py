"""Linear.

Budget: an output is one fp32 sum of K products and a bias, scaled, and rounded once. So it may
lose `sum_error` of K + 2 terms, times the scale, and one rounding to the output's dtype.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch

from ...ops.interfaces import Bound, LinearKernel
from ...reference.linear import LinearSpec
from ..budget import Expected, rounded_once, sum_error
from ..buffers import Buffers
from ..record import Case, Record, Tensors
from ..values import DTYPES, LANES, ROW_TILES, activations, around, normal

_PANEL = 32  # output features
_DEPTHS = (32, 64, 256, 1024)  # a chunk, the two sizes of piece, and a slab


@dataclass(frozen=True)
class LinearCase(Case):
    dtype: torch.dtype
    m: int
    n: int
    k: int
    bias: bool = False
    scale: float = 1.0
    fp32_out: bool = False
    extreme: bool = False

    @property
    def out_dtype(self) -> torch.dtype:
        return torch.float32 if self.fp32_out else self.dtype


class LinearRecord(Record[LinearCase]):
    op = "linear"
    per_token = ("x",)

    def cases(self) -> Iterator[LinearCase]:
        for dtype in DTYPES:
            case = partial(LinearCase, dtype)
            yield case(31, 31, 128)
            for m in (0, 2, 3, 4, 8, 9, 10, 97, *around(*ROW_TILES)):
                yield case(m, 37, 70, fp32_out=m % 2 == 0, strided=m % 3 == 0)
            for n in around(*LANES, _PANEL):
                yield case(7, n, 40, bias=True, strided=True)
            for k in (2, *around(*_DEPTHS)):
                yield case(13, 33, k, fp32_out=k % 2 == 0, strided=True)
            for n in around(4 * _PANEL)[1:]:  # deep products take four panels at a time
                yield case(50, n, 1100, bias=True, scale=0.125)
            yield case(1, 200, 2100, fp32_out=True)
            yield case(14, 45, 100, extreme=True)
            yield case(14, 45, 100, scale=-30.0, extreme=True, strided=True)  # overflows fp16
            yield case(14, 45, 100, bias=True, scale=1 / 6, fp32_out=True, extreme=True)

    def spec(self, case: LinearCase) -> LinearSpec:
        return LinearSpec(case.k, case.n, case.dtype)

    def inputs(self, case: LinearCase, rng: torch.Generator) -> Tensors:
        return {
            "x": activations(rng, case.dtype, case.m, case.k, extreme=case.extreme),
            "weight": normal(rng, case.dtype, case.n, case.k, std=case.k**-0.5),
            "bias": normal(rng, case.dtype, case.n, std=float(case.bias)),
        }

    def bind(
        self, kernel: LinearKernel, case: LinearCase, inputs: Tensors, buffers: Buffers
    ) -> Bound:
        weight, cut = buffers.weight("weight", inputs["weight"]), case.n // 3
        kernel.load(weight[cut:], cut)
        if cut:
            kernel.load(weight[:cut])
        if case.bias:
            kernel.load_bias(buffers.weight("bias", inputs["bias"]))
        x = buffers.input("x", inputs["x"], rows=True)
        out = buffers.output("out", (len(x), case.n), case.out_dtype, rows=True)
        return kernel.bind(x, out, case.scale)

    def expected(self, case: LinearCase, inputs: Tensors) -> dict[str, Expected]:
        y, error = affine(inputs["x"].double(), inputs["weight"].double(), inputs["bias"].double())
        return {"out": rounded_once(y * case.scale, case.out_dtype, error * abs(case.scale))}


def affine(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """x Wᵀ + bias, and what computing it in fp32 may lose."""
    y = x @ weight.T + bias
    return y, sum_error(x.shape[1] + 2, x.square() @ weight.square().T + bias.square(), y)


RECORD = LinearRecord()
