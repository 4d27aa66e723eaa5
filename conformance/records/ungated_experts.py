"""Experts with a squared ReLU and no gate.

The budget is that of `experts`, but for the activation's own: the square is rounded once, and
carries the error of its input with a slope of twice that input.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ...reference.ops.activation import SQUARED_RELU, Activation
from ..harness.budget import U32
from .experts import ExpertsCase, ExpertsRecord
from .shared.values import BLOCK_FORMATS, DTYPES, WEIGHT_FORMATS, around

_PANEL = 32


@dataclass(frozen=True)
class UngatedCase(ExpertsCase):
    @property
    def activation(self) -> Activation:
        return SQUARED_RELU


class UngatedExpertsRecord(ExpertsRecord):
    op = "ungated_experts"
    kind = UngatedCase

    def cases(self) -> Iterator[ExpertsCase]:
        for dtype in DTYPES:
            case = partial(UngatedCase, dtype)
            yield from (case(tokens, routing="same") for tokens in (0, 1, 49))
            for width in (*around(_PANEL // 2, _PANEL), 176):
                yield case(9, width=width, bias=width % 2 == 1, strided=True)
            yield case(40, experts=32, top_k=8, routing="any", bias=True)
            yield case(14, extreme=True)
        for format in WEIGHT_FORMATS:
            yield UngatedCase(torch.bfloat16, 40, 131, 176, bias=True, strided=True, weights=format)
            yield UngatedCase(torch.float16, 1, 300, 31, strided=True, weights=format)
        yield UngatedCase(torch.bfloat16, 14, 300, 70, bias=True, mix=BLOCK_FORMATS[-2:])

    def slow_cases(self) -> Iterator[ExpertsCase]:
        return iter(())

    def activate(self, case: ExpertsCase, *projected: Tensor) -> tuple[Tensor, Tensor]:
        up, error = projected
        a = up.relu().square()
        return a, U32 * a + (up + error).relu().square() - a


RECORD = UngatedExpertsRecord()
