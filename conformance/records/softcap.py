"""The softcap of logits.

Budget: only differences of logits matter, so the error is a share of the cap and not of the result.
That lets a kernel take tanh as (1 - e) / (1 + e), with e = exp(-2 |x| / cap). An error of 3 U32 in
exp moves that by at most 1.5 U32, and three roundings of its argument by at most 1.4 U32. The
difference, the sum, the quotient, the cap and its product add one each: 8 U32 in all.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from ...ops.definitions import SoftcapKernel
from ...ops.op import Arguments, Bound
from ...reference.ops.softcap import SoftcapSpec
from ..harness import real_sizes as real
from ..harness.budget import U32, Expected
from ..harness.buffers import Buffers
from ..harness.record import Case, Record, Tensors
from .shared.values import LANES, activations, around

_SPAN = 4096


@dataclass(frozen=True)
class SoftcapCase(Case):
    rows: int
    width: int
    cap: float = 30.0
    extreme: bool = False


class SoftcapRecord(Record[SoftcapCase]):
    op = "softcap"
    per_token = ("x",)

    def cases(self) -> Iterator[SoftcapCase]:
        yield from (SoftcapCase(rows, 3 * _SPAN + 5) for rows in (0, 1, 7))
        yield from (SoftcapCase(3, width, 0.7, strided=True) for width in around(*LANES, _SPAN))
        yield SoftcapCase(12, 100, extreme=True)

    def large_cases(self) -> dict[str, SoftcapCase]:
        return {
            "sequences": SoftcapCase(real.SEQUENCES, 16),
            "vocabulary": SoftcapCase(2, real.VOCABULARY),
        }

    def far_cases(self) -> dict[str, SoftcapCase]:
        return {"row offset": SoftcapCase(3, 128, spread=True)}

    def spec(self, case: SoftcapCase) -> SoftcapSpec:
        return SoftcapSpec(case.width)

    def case_of(self, spec: SoftcapSpec, call: Arguments) -> SoftcapCase:
        return SoftcapCase(len(call["x"]), spec.width, call["cap"])

    def inputs(self, case: SoftcapCase, rng: torch.Generator) -> Tensors:
        x = case.cap * activations(rng, torch.float32, case.rows, case.width, extreme=case.extreme)
        if case.extreme:
            x[5::6, :1], x[5::6, 1:2] = torch.inf, -torch.inf
        return {"x": x}

    def bind(
        self, kernel: SoftcapKernel, case: SoftcapCase, inputs: Tensors, buffers: Buffers
    ) -> Bound:
        return self.bind_with(kernel, case, inputs, buffers, cap=case.cap)

    def expected(self, case: SoftcapCase, inputs: Tensors) -> dict[str, Expected]:
        exact = case.cap * (inputs["x"].double() / case.cap).tanh()
        return {"x": Expected(exact, torch.full_like(exact[:, :1], 8 * U32 * case.cap))}


RECORD = SoftcapRecord()
