"""RMSNorm.

Budget: the new residual is rounded once, after the scale and its product with x have each been
rounded to fp32. The output inherits that error. It also loses half the relative error of the sum
of squares, which for n positive terms is sqrt(n) U32; then 4 U32 for the mean, the root, its
reciprocal and two products; and one rounding to the dtype.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch

from ...ops.definitions import RmsNormKernel
from ...ops.op import Arguments, Bound
from ...reference.ops.rms_norm import RmsNormSpec
from ..harness import real_sizes as real
from ..harness.budget import U32, Expected, rounded_once
from ..harness.buffers import Buffers
from ..harness.record import Case, Record, Tensors
from .shared.values import DTYPES, EACH_DTYPE, LANES, activations, around, normal


@dataclass(frozen=True)
class RmsNormCase(Case):
    dtype: torch.dtype
    tokens: int
    width: int
    groups: int = 1
    eps: float = 1e-6
    #: What x is multiplied by as it joins a residual; None for no residual.
    scale: float | None = None
    in_place: bool = False
    extreme: bool = False


class RmsNormRecord(Record[RmsNormCase]):
    op = "rms_norm"
    formats = EACH_DTYPE
    per_token = ("x", "residual")

    def cases(self) -> Iterator[RmsNormCase]:
        for dtype in DTYPES:
            case = partial(RmsNormCase, dtype)
            for tokens in (0, 1, 33):  # the last is enough to be shared between threads
                yield case(tokens, 576, scale=1.0)
            for width in around(*LANES):
                yield case(3, width, groups=2, strided=True)
                yield case(3, width, scale=0.22, in_place=width % 2 == 0, strided=True)
            yield case(5, 64, groups=3, in_place=True, strided=True)
            yield case(5, 70, groups=3, scale=-2.0)
            yield case(2, 4099, eps=0.5)
            yield case(12, 100, extreme=True)
            yield case(12, 100, scale=0.22, extreme=True)

    def large_cases(self) -> dict[str, RmsNormCase]:
        case = partial(RmsNormCase, torch.bfloat16)
        return {
            "tokens": case(real.TOKENS, 16, scale=1.0),
            "width": case(3, real.HIDDEN, scale=1.0),
            "heads": case(3, 128, groups=real.HEADS, in_place=True),
        }

    def far_cases(self) -> dict[str, RmsNormCase]:
        return {"row offset": RmsNormCase(torch.bfloat16, 3, 128, spread=True)}

    def spec(self, case: RmsNormCase) -> RmsNormSpec:
        return RmsNormSpec(case.width, case.eps, case.dtype)

    def inputs(self, case: RmsNormCase, rng: torch.Generator) -> Tensors:
        shape = case.tokens, case.groups, case.width
        return {
            "x": activations(rng, case.dtype, *shape, extreme=case.extreme),
            # With `extreme` it passes fp16's range, as the residuals of real models do.
            "residual": normal(rng, torch.float32, *shape, std=1e5 if case.extreme else 1.0),
            "weight": normal(rng, torch.float32, case.width),
        }

    def bind(
        self, kernel: RmsNormKernel, case: RmsNormCase, inputs: Tensors, buffers: Buffers
    ) -> Bound:
        given: dict[str, object] = {}
        if case.in_place:
            given["x"] = given["out"] = buffers.updated("out", inputs["x"], rows=True)
        if case.scale is None:
            inputs = {name: inputs[name] for name in ("x", "weight")}
        else:
            given["scale"] = case.scale
        return self.bind_with(kernel, case, inputs, buffers, **given)

    def case_of(self, spec: RmsNormSpec, call: Arguments) -> RmsNormCase:
        tokens, groups, width = call["x"].shape
        scale = None if call["residual"] is None else call["scale"]
        in_place = call["x"].data_ptr() == call["out"].data_ptr()
        return RmsNormCase(spec.dtype, tokens, width, groups, spec.eps, scale, in_place)

    def expected(self, case: RmsNormCase, inputs: Tensors) -> dict[str, Expected]:
        x, expected = inputs["x"].double(), {}
        inherited = torch.zeros_like(x)
        if case.scale is not None:
            added = x * case.scale
            x = inputs["residual"].double() + added
            expected["residual"] = rounded_once(x, torch.float32, 2 * U32 * added.abs())
            inherited = U32 * (x.abs() + 2 * added.abs())
        factor = inputs["weight"].double() / (x.square().mean(-1, keepdim=True) + case.eps).sqrt()
        own = (math.sqrt(case.width) / 2 + 4) * U32 * x.abs()
        error = (inherited + own) * factor.abs()
        return expected | {"out": rounded_once(x * factor, case.dtype, error)}


RECORD = RmsNormRecord()
