"""The fused MoE layer.

Budget: the oracle rounds nothing, so an activation a = silu(gate) * up may be off by its rounding
to the dtype, by the `sum_error` of gate and of up carried through the product, and by 8 U32 for exp
and the division. A rounding's standard deviation is about 0.42 of its bound, so it counts twice:
that is 4.8 deviations, and a strict bound for up to four terms. These errors are independent of
each other and of the `sum_error` of the down projection and of the combination, so all add as a
root sum of squares. The result is then rounded once.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch

from ...ops.interfaces import Bound, ExpertsKernel
from ...reference.experts import ExpertsSpec
from ..budget import U32, Expected, rounded_once, rounding_error, sum_error
from ..buffers import Buffers
from ..record import Case, Record, Tensors
from ..values import DTYPES, ROW_TILES, activations, around, normal
from .linear import affine

_GATE_WIDTH, _PANEL, _TOKENS_PER_PASS = 16, 32, 1024


@dataclass(frozen=True)
class ExpertsCase(Case):
    dtype: torch.dtype
    tokens: int
    hidden: int = 40
    width: int = 24
    experts: int = 4
    top_k: int = 2
    #: "same" sends every token to the same experts; "any" has repeats and -1; "none" is all -1.
    routing: Literal["distinct", "same", "any", "none"] = "distinct"
    bias: bool = False
    up_scale: float = 1.0
    extreme: bool = False


class ExpertsRecord(Record[ExpertsCase]):
    op = "experts"
    per_token = ("x", "ids", "weights")

    def cases(self) -> Iterator[ExpertsCase]:
        for dtype in DTYPES:
            case = partial(ExpertsCase, dtype)
            for tokens in (0, *around(*ROW_TILES)):
                yield case(tokens, routing="same", strided=tokens % 2 == 1)
            for width in (*around(_GATE_WIDTH, _PANEL), 176):
                yield case(9, width=width, bias=width % 2 == 1)
            for hidden in around(_PANEL):
                yield case(9, hidden=hidden, bias=True, strided=True)
            for tokens in around(_TOKENS_PER_PASS)[1:]:
                yield case(tokens, hidden=9, width=5, routing="any", strided=True)
            yield case(15, hidden=1030, width=70, experts=2)
            yield case(15, hidden=130, width=1030, experts=2)
            yield case(1, experts=32, top_k=8)
            yield case(40, experts=32, top_k=8, routing="any", bias=True)
            yield case(5, experts=1, top_k=1)
            yield case(5, routing="none", bias=True)
            yield case(9, up_scale=8.0)
            yield case(14, extreme=True)

    def spec(self, case: ExpertsCase) -> ExpertsSpec:
        return ExpertsSpec(case.experts, case.hidden, case.width, case.dtype)

    def inputs(self, case: ExpertsCase, rng: torch.Generator) -> Tensors:
        e, h, i, dtype = case.experts, case.hidden, case.width, case.dtype
        ids = _choices(case, rng).int()
        weights = torch.rand(ids.shape, generator=rng)
        return {
            "x": activations(rng, dtype, case.tokens, h, extreme=case.extreme, degree=2),
            "ids": ids,
            "weights": weights.masked_fill(ids < 0, torch.nan),
            "gate": normal(rng, dtype, e, i, h, std=h**-0.5),
            "up": normal(rng, dtype, e, i, h, std=h**-0.5 * case.up_scale),
            "down": normal(rng, dtype, e, h, i, std=i**-0.5),
            "gate_up_bias": normal(rng, dtype, e, 2 * i, std=float(case.bias)),
            "down_bias": normal(rng, dtype, e, h, std=float(case.bias)),
        }

    def bind(
        self, kernel: ExpertsKernel, case: ExpertsCase, inputs: Tensors, buffers: Buffers
    ) -> Bound:
        for part in ("down", "up", "gate"):
            for expert, weight in enumerate(buffers.weight(part, inputs[part])):
                kernel.load(expert, part, weight)
        if case.bias:
            kernel.load_bias(*(buffers.weight(n, inputs[n]) for n in ("gate_up_bias", "down_bias")))
        x = buffers.input("x", inputs["x"], rows=True)
        ids, weights = (buffers.input(name, inputs[name]) for name in ("ids", "weights"))
        return kernel.bind(x, ids, weights, buffers.output("out", x.shape, x.dtype, rows=True))

    def expected(self, case: ExpertsCase, inputs: Tensors) -> dict[str, Expected]:
        wide = {name: tensor.double() for name, tensor in inputs.items()}
        total, squares, errors = torch.zeros(3, *wide["x"].shape, dtype=torch.float64)
        for e in range(case.experts):
            chosen = inputs["ids"] == e
            tokens = chosen.any(1)
            weight = torch.where(chosen, wide["weights"], 0.0).sum(1, keepdim=True)[tokens]
            gate_bias, up_bias = wide["gate_up_bias"][e].chunk(2)
            gate, gate_error = affine(wide["x"][tokens], wide["gate"][e], gate_bias)
            up, up_error = affine(wide["x"][tokens], wide["up"][e], up_bias)
            silu = gate * gate.sigmoid()
            a = silu * up
            slope = gate.sigmoid() * (1 + gate - silu)
            a_errors = (2 * rounding_error(a, case.dtype)).square() + (8 * U32 * a).square()
            a_errors += (gate_error * slope * up).square() + (up_error * silu).square()
            y, y_error = affine(a, wide["down"][e], wide["down_bias"][e])
            total[tokens] += weight * y
            squares[tokens] += (weight * y).square()
            y_errors = a_errors @ wide["down"][e].square().T + y_error.square()
            errors[tokens] += weight.square() * y_errors
        error = errors.sqrt().hypot(sum_error(case.top_k, squares, total))
        return {"out": rounded_once(total, case.dtype, error)}


def _choices(case: ExpertsCase, rng: torch.Generator) -> torch.Tensor:
    shape = case.tokens, case.top_k
    match case.routing:
        case "distinct":
            return torch.rand(case.tokens, case.experts, generator=rng).topk(case.top_k).indices
        case "same":
            return torch.randperm(case.experts, generator=rng)[: case.top_k].expand(shape)
        case "any":
            return torch.randint(-1, case.experts, shape, generator=rng)
        case "none":
            return torch.full(shape, -1)


RECORD = ExpertsRecord()
