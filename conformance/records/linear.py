"""Linear.

Budget: an output is one fp32 sum of K products and a bias, scaled, and rounded once. So it may lose
`sum_error` of K + 2 terms, times the scale, and one rounding to the output's dtype. Applying a
group's scale to a block's sum adds two roundings of that sum, which 2 more terms cover.

The oracle dequantizes the weights exactly. Where the format quantizes activations, it does so with
the format's own fp32 operations, so a kernel must find the same integers: there are no near ties.

A block's minimum multiplies the sum of its activations. That product and the codes' may cancel, so
each is a term of its own, which is rounded up to three times and then added.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

import torch
from torch import Tensor

from ...ops.definitions import LinearKernel
from ...ops.op import Arguments, Bound
from ...reference.formats.weight_codes import FP8, INT8
from ...reference.formats.weight_formats import (
    QuantizedWeight,
    Weight,
    WeightFormat,
    in_groups,
    values_of,
)
from ...reference.ops.linear import LinearSpec
from ...reference.ops.quantize import CONVERSIONS
from ..harness import real_sizes as real
from ..harness.budget import Expected, rounded_once, sum_error
from ..harness.buffers import Buffers
from ..harness.record import Case, Record, Tensors
from .shared.values import (
    BLOCK_FORMATS,
    DTYPES,
    EACH_PRODUCT,
    EVERY_FORMAT,
    HALVES,
    LANES,
    ROW_TILES,
    WEIGHT_FORMATS,
    activations,
    around,
    normal,
    weight_in,
    weights,
)

_PANEL = 32  # output features
_DEPTHS = (32, 64, 256, 1024)  # a chunk, the two sizes of piece, and a slab
_STREAMED = 27 * _PANEL + 5  # these panels are read two to four at a time, by the number of threads
_BANDS = 8 * 128 + 1  # tokens: on a GPU, eight tiles of them pass each tile of weights together
_WIDENED_AT_ONCE = 1 << 18  # weights; a real LM head would take gigabytes in fp64
_OWN_ROUNDINGS = 4  # of a minimum's product
_EXTREME_BYTES = {INT8: (0x7F, 0x80), FP8: (0x7E, 0xFE, 0x01, 0x87)}  # FP8's subnormals too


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
    weights: WeightFormat | None = None
    #: Every weight and activation at the end of its range, where narrow sums would overflow. Equal
    #: terms do not round independently, as `sum_error` assumes, so the output is not fp32.
    saturated: bool = False
    #: Reads `m` rows of the weight back, as a tied embedding does. They must be exact.
    lookup: bool = False

    @property
    def out_dtype(self) -> torch.dtype:
        return torch.float32 if self.fp32_out else self.dtype


class LinearRecord(Record[LinearCase]):
    op = "linear"
    formats = EACH_PRODUCT
    per_token = ("x",)

    def essential_cases(self) -> Iterator[LinearCase]:
        yield LinearCase(torch.bfloat16, _BANDS, 129, 32)
        yield LinearCase(torch.bfloat16, ROW_TILES[-1], 8 * _PANEL, 1100)  # sums with no room after
        for format in CONVERSIONS.values():  # one element in the last block, whatever its size
            yield LinearCase(torch.bfloat16, 3, 5, 257, weights=format)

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
            for n in around(4 * _PANEL)[1:]:  # deep products take up to four panels at a time
                yield case(50, n, 1100, bias=True, scale=0.125)
            yield case(1, 200, 2100, fp32_out=True)
            yield case(9, 70, 67, lookup=True)
            yield case(14, 45, 100, extreme=True)
            yield case(14, 45, 100, scale=-30.0, extreme=True, strided=True)  # overflows fp16
            yield case(14, 45, 100, bias=True, scale=1 / 6, fp32_out=True, extreme=True)
            yield from (case(m, _STREAMED, 70, bias=True) for m in (2, 1))
        for format in WEIGHT_FORMATS:
            yield from _quantized_cases(format, torch.bfloat16, format in CONVERSIONS.values())
            yield from _quantized_cases(format, torch.float16, thorough=False)
        for format in BLOCK_FORMATS:
            yield from _quantized_cases(format, torch.bfloat16, thorough=False)
            half = partial(LinearCase, torch.float16, weights=format)
            yield from (half(m, 37, 300) for m in (2, 4))
            yield half(9, 37, 300, lookup=True)
            yield half(1, _STREAMED, 70)

    def slow_cases(self) -> Iterator[LinearCase]:
        quick = set(self.cases())
        for format, dtype in product(EVERY_FORMAT, HALVES):
            thorough = format in WEIGHT_FORMATS or dtype == torch.bfloat16
            yield from (c for c in _quantized_cases(format, dtype, thorough) if c not in quick)

    def large_cases(self) -> dict[str, LinearCase]:
        case = partial(LinearCase, torch.bfloat16)
        return {
            "tokens": case(real.TOKENS, 16, 32),
            "depth": case(14, 32, real.INTERMEDIATE, fp32_out=True),
            "vocabulary": case(2, real.VOCABULARY, 32, bias=True, fp32_out=True),
            "token id": case(9, real.VOCABULARY, 8, lookup=True),
        }

    def far_cases(self) -> dict[str, LinearCase]:
        case = partial(LinearCase, torch.bfloat16, 5, 32, 128, spread=True)
        return {"row offset": case(), "logits' offset": case(fp32_out=True)}

    def spec(self, case: LinearCase) -> LinearSpec:
        return LinearSpec(case.k, case.n, case.dtype, case.weights)

    def inputs(self, case: LinearCase, rng: torch.Generator) -> Tensors:
        inputs = {
            "x": activations(rng, case.dtype, case.m, case.k, extreme=case.extreme),
            **weights("weight", rng, case.weights, case.dtype, case.n, case.k, std=case.k**-0.5),
            "bias": normal(rng, case.dtype, case.n, std=float(case.bias)),
        }
        if case.lookup:
            inputs["x"] = torch.randint(case.n, (case.m,), generator=rng)
            inputs["x"][-1:] = case.n - 1
        if case.saturated and case.weights:
            inputs["x"] = inputs["x"][:, :1].expand(-1, case.k)
            extremes = _EXTREME_BYTES.get(case.weights.code, (0x00, 0x77, 0xFF))
            for first, byte in enumerate(extremes):
                inputs["weight"][first :: len(extremes)] = byte
        return inputs

    def bind(
        self, kernel: LinearKernel, case: LinearCase, inputs: Tensors, buffers: Buffers
    ) -> Bound:
        weight = buffers.weights("weight", weight_in(inputs, "weight", case.weights, case.k))
        cut = case.n // 3
        kernel.load(weight[cut:], cut)
        if cut:
            kernel.load(weight[:cut])
        if case.bias:
            kernel.load_bias(buffers.weight("bias", inputs["bias"]))
        m = len(inputs["x"])
        if case.lookup:
            ids = buffers.input("x", inputs["x"])
            rows = buffers.output("out", (m, case.k), torch.float32)
            return lambda: rows.copy_(kernel.rows(ids))
        out = buffers.output("out", (m, case.n), case.out_dtype, rows=True)
        return self.bind_with(kernel, case, inputs, buffers, out=out, scale=case.scale)

    def validate(self, case: LinearCase, inputs: Tensors) -> None:
        if not case.lookup:  # whose x holds ids
            super().validate(case, inputs)

    def case_of(self, spec: LinearSpec, call: Arguments) -> LinearCase:
        shape = len(call["x"]), spec.out_features, spec.in_features
        options = bool(call["bias"].any()), call["scale"], call["out"].dtype == torch.float32
        return LinearCase(spec.dtype, *shape, *options, weights=spec.weights)

    def expected(self, case: LinearCase, inputs: Tensors) -> dict[str, Expected]:
        weight = weight_in(inputs, "weight", case.weights, case.k)
        if case.lookup:
            return {"out": Expected(values_of(weight[inputs["x"]], torch.float32))}
        y, error = affine(inputs["x"].double(), weight, inputs["bias"].double())
        return {"out": rounded_once(y * case.scale, case.out_dtype, error * abs(case.scale))}


def _quantized_cases(
    format: WeightFormat, dtype: torch.dtype, thorough: bool
) -> Iterator[LinearCase]:
    case = partial(LinearCase, dtype, weights=format)
    yield case(31, 31, 128)
    yield case(1, 70, 2100, fp32_out=True)
    yield case(50, 33, 1100, bias=True, scale=0.125, strided=True)
    yield case(14, 45, 300, fp32_out=True, extreme=True)
    yield case(19, 33, 256, saturated=True)
    if thorough:
        yield case(9, 70, 300, lookup=True)
        yield case(2, _STREAMED, 170, bias=True)
        for m in (0, 2, 3, 4, 8, 9, 10, 97, *around(*ROW_TILES)):
            yield case(m, 37, 170, fp32_out=m % 2 == 0, strided=m % 3 == 0)
        for n in around(_PANEL):
            yield case(7, n, 40, bias=True, strided=True)
        for k in (2, *around(128, *_DEPTHS)):
            yield case(13, 33, k, fp32_out=True, strided=True)
    yield case(1, _STREAMED, 300, fp32_out=True)  # the last case is always sampled


def affine(
    x: Tensor, weight: Weight, bias: Tensor, x_error: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """x Wᵀ + bias in fp64, and what it may lose in fp32 and from independent errors in x."""
    terms = x.shape[1] + 2
    if isinstance(weight, QuantizedWeight):
        x, terms = weight.activations(x), terms + 2
    y, error = x.new_empty(2, len(x), len(weight))
    x_squares = x.square()
    for slab, wide in slabs(weight):
        y[:, slab], squares = x @ wide.T + bias[slab], wide.square().T
        error[:, slab] = sum_error(terms, x_squares @ squares + bias[slab].square(), y[:, slab])
        if isinstance(weight, QuantizedWeight) and weight.format.minimums:
            offsets = _squares_of_minimums(x, weight[slab])
            error[:, slab] = error[:, slab].hypot(sum_error(_OWN_ROUNDINGS, offsets, 0 * offsets))
        if x_error is not None:
            error[:, slab] = error[:, slab].hypot((x_error.square() @ squares).sqrt())
    return y, error


def _squares_of_minimums(x: Tensor, weight: QuantizedWeight) -> Tensor:
    """The sum over the blocks of (minimum * the sum of the activations)²."""
    block, lowest = weight.format.block, replace(weight, codes=torch.zeros_like(weight.codes))
    minimums = lowest.dequantize(torch.float64)[:, ::block]
    return in_groups(x, block).sum(-1).square() @ minimums.square().T


def slabs(weight: Weight) -> Iterator[tuple[slice, Tensor]]:
    """Its rows in fp64, some at a time."""
    step = max(1, _WIDENED_AT_ONCE // weight.shape[1])
    for first in range(0, len(weight), step):
        yield (slab := slice(first, first + step)), values_of(weight[slab], torch.float64)


RECORD = LinearRecord()
