"""The gate.

Budget: exp may lose 3 U32, and the sum, the quotient and the product one each, so 6 U32 of the
result covers them. A sigmoid below fp32's least normal number may be flushed to zero. GELU has one
more product, and its sigmoid's argument has six roundings. The result is then rounded to the dtype.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product

import torch

from ...ops.op import Arguments
from ...reference.ops.activation import GELU
from ...reference.ops.gate import GateSpec
from ..harness import real_sizes as real
from ..harness.budget import U32, Expected, rounded_once
from ..harness.record import Case, Record, Tensors
from .shared.values import DTYPES, EACH_DTYPE, LANES, activations, around, normal

_FLUSHED = 2 * torch.finfo(torch.float32).tiny


@dataclass(frozen=True)
class GateCase(Case):
    dtype: torch.dtype
    tokens: int
    width: int
    extreme: bool = False
    gelu: bool = False


class GateRecord(Record[GateCase]):
    op = "gate"
    formats = EACH_DTYPE
    per_token = ("x", "gate")

    def cases(self) -> Iterator[GateCase]:
        for dtype, gelu in product(DTYPES, (False, True)):
            case = partial(GateCase, dtype, gelu=gelu)
            yield from (case(tokens, 2048) for tokens in (0, 1, 33))
            yield from (case(3, width, strided=True) for width in around(*LANES))
            yield case(12, 100, extreme=True)

    def large_cases(self) -> dict[str, GateCase]:
        return {
            "tokens": GateCase(torch.bfloat16, real.TOKENS, 16),
            "width": GateCase(torch.bfloat16, 3, real.HIDDEN),
        }

    def far_cases(self) -> dict[str, GateCase]:
        return {"row offset": GateCase(torch.bfloat16, 3, 128, spread=True)}

    def spec(self, case: GateCase) -> GateSpec:
        return GateSpec(case.width, case.dtype, case.gelu)

    def case_of(self, spec: GateSpec, call: Arguments) -> GateCase:
        return GateCase(spec.dtype, len(call["x"]), spec.width, gelu=spec.gelu)

    def inputs(self, case: GateCase, rng: torch.Generator) -> Tensors:
        shape = case.tokens, case.width
        return {
            "x": activations(rng, case.dtype, *shape, extreme=case.extreme),
            "gate": normal(rng, case.dtype, *shape, std=100.0 if case.extreme else 3.0),
        }

    def expected(self, case: GateCase, inputs: Tensors) -> dict[str, Expected]:
        x, z, lost = inputs["x"].double(), inputs["gate"].double(), torch.tensor(6.0)
        if case.gelu:
            x, z = x * z, GELU.alpha * z * (1 + GELU.cubic * z * z)
            lost = 7 + 6 * z.abs() * (-z).sigmoid()
        exact = x * z.sigmoid()
        return {"x": rounded_once(exact, case.dtype, lost * U32 * exact.abs() + _FLUSHED * x.abs())}


RECORD = GateRecord()
