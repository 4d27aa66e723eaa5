"""A linear layer for each head. Each has the budget that `linear` derives."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch

from ...ops.definitions import HeadLinearKernel
from ...ops.op import Arguments, Bound
from ...reference.formats.weight_formats import WeightFormat
from ...reference.ops.head_linear import HeadLinearSpec
from ..harness import real_sizes as real
from ..harness.budget import Expected, rounded_once
from ..harness.buffers import Buffers
from ..harness.record import Case, Record, Tensors
from .linear import affine
from .shared.values import (
    BLOCK_FORMATS,
    EACH_PRODUCT,
    ROW_TILES,
    activations,
    around,
    weight_in,
    weights,
)


@dataclass(frozen=True)
class HeadLinearCase(Case):
    dtype: torch.dtype
    tokens: int
    heads: int
    n: int
    k: int
    extreme: bool = False
    weights: WeightFormat | None = None


class HeadLinearRecord(Record[HeadLinearCase]):
    op = "head_linear"
    formats = EACH_PRODUCT
    per_token = ("x",)

    def cases(self) -> Iterator[HeadLinearCase]:
        for dtype, format in map(dict.values, EACH_PRODUCT):
            case = partial(HeadLinearCase, dtype, weights=format)
            yield case(1, 5, 130, 192)
            yield case(50, 3, 33, 70, strided=True)
            if dtype == torch.bfloat16:
                yield case(14, 2, 31, 300, extreme=True)
        yield HeadLinearCase(torch.bfloat16, 14, 3, 33, 170, weights=BLOCK_FORMATS[-1])
        for tokens in (0, *around(*ROW_TILES)):
            yield HeadLinearCase(torch.bfloat16, tokens, 1 + tokens % 3, 37, 1 + tokens)

    def large_cases(self) -> dict[str, HeadLinearCase]:
        return {
            "tokens": HeadLinearCase(torch.bfloat16, real.TOKENS, 2, 8, 16),
            "heads": HeadLinearCase(torch.bfloat16, 3, real.HEADS, 16, 32),
            "head size": HeadLinearCase(torch.bfloat16, 3, 2, real.HEAD_DIM, real.HEAD_DIM),
        }

    def far_cases(self) -> dict[str, HeadLinearCase]:
        return {"row offset": HeadLinearCase(torch.bfloat16, 5, 2, 32, 128, spread=True)}

    def spec(self, case: HeadLinearCase) -> HeadLinearSpec:
        return HeadLinearSpec(case.heads, case.k, case.n, case.dtype, case.weights)

    def case_of(self, spec: HeadLinearSpec, call: Arguments) -> HeadLinearCase:
        sizes = len(call["x"]), spec.heads, spec.out_features, spec.in_features
        return HeadLinearCase(spec.dtype, *sizes, weights=spec.weights)

    def inputs(self, case: HeadLinearCase, rng: torch.Generator) -> Tensors:
        dtype, heads, k = case.dtype, case.heads, case.k
        return {
            "x": activations(rng, dtype, case.tokens, heads, k, extreme=case.extreme),
            **weights("weight", rng, case.weights, dtype, heads, case.n, k, std=k**-0.5),
        }

    def bind(
        self, kernel: HeadLinearKernel, case: HeadLinearCase, inputs: Tensors, buffers: Buffers
    ) -> Bound:
        weight = buffers.weights("weight", weight_in(inputs, "weight", case.weights, case.k))
        for head in reversed(range(case.heads)):
            kernel.load(head, weight[head])
        return self.bind_with(kernel, case, inputs, buffers)

    def expected(self, case: HeadLinearCase, inputs: Tensors) -> dict[str, Expected]:
        x, weight = inputs["x"].double(), weight_in(inputs, "weight", case.weights, case.k)
        each = (affine(x[:, head], weight[head], x.new_zeros(case.n)) for head in range(case.heads))
        y, error = (torch.stack(parts, 1) for parts in zip(*each, strict=True))
        return {"out": rounded_once(y, case.dtype, error)}


RECORD = HeadLinearRecord()
