"""Adding to a running total.

Budget: the scale is rounded to fp32 and so is its product, which costs 2 U32 of that term. The sum,
the gain and its product cost one each. Each output is then rounded to its dtype.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch

from ...ops.definitions import AddKernel
from ...ops.op import Arguments, Bound
from ...reference.ops.add import AddSpec
from ..harness import real_sizes as real
from ..harness.budget import U32, Expected, rounded_once
from ..harness.buffers import Buffers
from ..harness.record import Case, Record, Tensors
from .shared.values import DTYPES, EACH_DTYPE, LANES, activations, around


@dataclass(frozen=True)
class AddCase(Case):
    dtype: torch.dtype
    tokens: int
    width: int
    fp32_total: bool = True
    out: bool = True
    scale: float = 1.0
    gain: float = 1.0
    extreme: bool = False


class AddRecord(Record[AddCase]):
    op = "add"
    formats = EACH_DTYPE
    per_token = ("x", "total")

    def cases(self) -> Iterator[AddCase]:
        for dtype in DTYPES:
            case = partial(AddCase, dtype)
            yield from (case(tokens, 2048, out=tokens < 2, gain=0.3) for tokens in (0, 1, 33))
            for width in around(*LANES):
                yield case(3, width, width % 2 == 0, scale=-1.7, gain=0.7, strided=True)
            yield case(12, 100, scale=0.22, extreme=True)

    def large_cases(self) -> dict[str, AddCase]:
        return {
            "tokens": AddCase(torch.bfloat16, real.TOKENS, 16),
            "width": AddCase(torch.bfloat16, 3, real.HIDDEN),
        }

    def far_cases(self) -> dict[str, AddCase]:
        return {"row offset": AddCase(torch.bfloat16, 3, 128, spread=True)}

    def spec(self, case: AddCase) -> AddSpec:
        return AddSpec(case.width, case.dtype)

    def case_of(self, spec: AddSpec, call: Arguments) -> AddCase:
        kinds = call["total"].dtype == torch.float32, call["out"] is not None
        return AddCase(spec.dtype, len(call["x"]), spec.width, *kinds, call["scale"], call["gain"])

    def inputs(self, case: AddCase, rng: torch.Generator) -> Tensors:
        shape, wide = (case.tokens, case.width), torch.float32 if case.fp32_total else case.dtype
        return {
            "x": activations(rng, case.dtype, *shape, extreme=case.extreme),
            "total": activations(rng, wide, *shape),
        }

    def bind(self, kernel: AddKernel, case: AddCase, inputs: Tensors, buffers: Buffers) -> Bound:
        absent = {} if case.out else {"out": None}
        factors = {"scale": case.scale, "gain": case.gain}
        return self.bind_with(kernel, case, inputs, buffers, **factors, **absent)

    def expected(self, case: AddCase, inputs: Tensors) -> dict[str, Expected]:
        term = inputs["x"].double() * case.scale * case.gain
        exact = inputs["total"].double() * case.gain + term
        error = U32 * (2 * term.abs() + 3 * exact.abs())
        dtypes = {"total": inputs["total"].dtype} | ({"out": case.dtype} if case.out else {})
        return {name: rounded_once(exact, dtype, error) for name, dtype in dtypes.items()}


RECORD = AddRecord()
