"""The fused MoE layer.

Budget: the oracle rounds nothing, so an activation a = f(gate, up) may be off by its rounding to
the dtype, by the `sum_error` of gate and of up carried through the product, and by 8 U32 for exp
and the division, and U32 of exp's argument for each of its roundings. A rounding's deviation
is about 0.42 of its bound, so it counts twice: that is 4.8 deviations, and a strict bound for up to
four terms. These errors are independent of each other and of the `sum_error` of the down projection
and of the combination, so all add as a root sum of squares. The result is then rounded once.

Near ties: an integer format rounds `a` to the dtype and then to integers, and the oracle does both.
Where the error of `a`, or of the largest `a` in its block, leaves either rounding open, the
activation may be off by the distance to the farthest outcome. Everywhere else it must be exact.
Such a distance is lost whole or not at all, and a block's largest value moves all of the block at
once, so these are not small independent errors: they add in full.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, cycle, product
from typing import Any, Literal

import torch
from torch import Tensor

from ...ops.definitions import ExpertsKernel
from ...ops.op import Arguments, Bound
from ...reference.formats.weight_formats import (
    QuantizedWeight,
    Weight,
    WeightFormat,
    in_groups,
    to_int8,
)
from ...reference.ops.activation import GELU, SILU, Activation, ClampedSwiGLU
from ...reference.ops.experts import ExpertsSpec
from ...reference.ops.quantize import CONVERSIONS
from ..harness import real_sizes as real
from ..harness.budget import U32, Expected, rounded_once, rounding_error, sum_error
from ..harness.buffers import Buffers
from ..harness.record import Case, Record, Tensors
from .linear import affine, slabs
from .shared.values import (
    BLOCK_FORMATS,
    DTYPES,
    EACH_PRODUCT,
    EVERY_FORMAT,
    HALVES,
    ROW_TILES,
    WEIGHT_FORMATS,
    activations,
    around,
    mask_of,
    normal,
    weight_in,
    weights,
)

_GATE_WIDTH, _PANEL, _TOKENS_PER_PASS = 16, 32, 1024
_Q8_0, _, _, _Q4_K, _, _Q6_K, _IQ4_XS, _ = BLOCK_FORMATS
#: The formats of a gate, an up and a down.
_MIXES = (
    (_Q4_K, _Q4_K, _Q6_K),
    (_IQ4_XS, _Q8_0, CONVERSIONS["int8"]),
    (None, _Q4_K, CONVERSIONS["fp8"]),
)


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
    weights: WeightFormat | None = None
    #: With one, the activation is gpt-oss's.
    limit: float | None = None
    alpha: float = ClampedSwiGLU.alpha
    beta: float = ClampedSwiGLU.beta
    cubic: float = 0.0
    #: As the spec's. It takes the place of `weights`.
    mix: tuple[WeightFormat | None, ...] = ()

    @property
    def activation(self) -> Activation:
        if self.limit is None:
            return SILU
        return ClampedSwiGLU(self.limit, self.alpha, self.beta, self.cubic)


class ExpertsRecord(Record[ExpertsCase]):
    op = "experts"
    formats = EACH_PRODUCT
    per_token = ("x", "ids", "weights")
    kind = ExpertsCase

    def essential_cases(self) -> Iterator[ExpertsCase]:
        for tokens in (1, 9):  # a GPU adds eight choices at a time, and sorts 64 pairs in one pass
            yield self.kind(torch.bfloat16, tokens, 9, 5, 11, top_k=9, strided=True)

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
            yield case(9, up_scale=8.0, limit=0.75, bias=True)
            yield case(14, limit=7.0, extreme=True)
            yield case(9, limit=2.0, alpha=0.5, beta=-0.25)
            yield case(9, bias=True, **vars(GELU))
            yield case(14, extreme=True, **vars(GELU))
        for format in WEIGHT_FORMATS:
            yield from _quantized_cases(format, torch.bfloat16, format in CONVERSIONS.values())
            yield from _quantized_cases(format, torch.float16, thorough=False)
        for format in BLOCK_FORMATS:
            yield ExpertsCase(torch.bfloat16, 14, hidden=300, width=70, bias=True, weights=format)
        for mix, dtype in zip(_MIXES, cycle(HALVES)):
            yield ExpertsCase(dtype, 1, hidden=300, width=49, mix=mix)
            yield ExpertsCase(dtype, 40, 131, 176, routing="any", bias=True, strided=True, mix=mix)

    def slow_cases(self) -> Iterator[ExpertsCase]:
        quick = set(self.cases())
        for format, dtype in product(EVERY_FORMAT, HALVES):
            thorough = format in WEIGHT_FORMATS
            yield from (c for c in _quantized_cases(format, dtype, thorough) if c not in quick)

    def large_cases(self) -> dict[str, ExpertsCase]:
        case = partial(self.kind, torch.bfloat16, hidden=32, width=16)
        return {
            "hidden": case(3, hidden=real.HIDDEN, experts=2),
            "intermediate": case(3, width=real.INTERMEDIATE, hidden=16, experts=1, top_k=1),
            "tokens": case(real.TOKENS, hidden=16, top_k=1, routing="same"),
            "experts": case(9, experts=real.EXPERTS, top_k=8, bias=True),
            "top-k": case(9, experts=real.TOP_K + 1, top_k=real.TOP_K),
        }

    def far_cases(self) -> dict[str, ExpertsCase]:
        return {"row offset": self.kind(torch.bfloat16, 5, 32, 32, 2, spread=True)}

    def spec(self, case: ExpertsCase) -> ExpertsSpec:
        kind: Any = self.definition.spec
        sizes = case.experts, case.hidden, case.width
        spec: ExpertsSpec = kind(*sizes, case.dtype, case.weights, case.activation)
        return spec.in_formats(case.mix) if case.mix else spec

    def inputs(self, case: ExpertsCase, rng: torch.Generator) -> Tensors:
        e, h, i, dtype = case.experts, case.hidden, case.width, case.dtype
        ids = _choices(case, rng).int()
        shares = torch.rand(ids.shape, generator=rng)
        spec, matrices = self.spec(case), dict[str, Tensor]()
        x = activations(rng, dtype, case.tokens, h, extreme=case.extreme, degree=2)
        for part, format in zip(spec.parts, spec.formats, strict=True):
            std = spec.shape(part)[1] ** -0.5 * (case.up_scale if part == "up" else 1)
            matrices |= weights(part, rng, format, dtype, e, *spec.shape(part), std=std)
        parts = case.activation.inputs
        return {
            "x": x,
            "ids": ids,
            "weights": shares.masked_fill(ids < 0, torch.nan),
            **matrices,
            "gate_up_bias": normal(rng, dtype, e, len(parts) * i, std=float(case.bias)),
            "down_bias": normal(rng, dtype, e, h, std=float(case.bias)),
        }

    def bind(
        self, kernel: ExpertsKernel, case: ExpertsCase, inputs: Tensors, buffers: Buffers
    ) -> Bound:
        for part, weight in _matrices(self.spec(case), inputs).items():
            guarded = buffers.weights(part, weight)
            for expert in range(case.experts):
                kernel.load(expert, part, guarded[expert])
        if case.bias:
            kernel.load_bias(*(buffers.weight(n, inputs[n]) for n in ("gate_up_bias", "down_bias")))
        return self.bind_with(kernel, case, inputs, buffers)

    def case_of(self, spec: ExpertsSpec, call: Arguments) -> ExpertsCase:
        tokens, top_k = call["ids"].shape
        bias = bool(call["gate_up_bias"].any() or call["down_bias"].any())
        sizes = tokens, spec.hidden, spec.intermediate, spec.experts, top_k
        activation = {} if spec.activation == SILU else vars(spec.activation)
        formats = {"mix": spec.mix} if spec.mix else {"weights": spec.weights}
        return self.kind(spec.dtype, *sizes, bias=bias, **formats | activation)

    def touched(self, call: Arguments, loaded: Tensors) -> Tensors:
        return dict.fromkeys(loaded, mask_of(len(loaded["down"]), call["ids"]))

    def expected(self, case: ExpertsCase, inputs: Tensors) -> dict[str, Expected]:
        wide = {
            name: inputs[name].double() for name in ("x", "weights", "gate_up_bias", "down_bias")
        }
        matrices = _matrices(self.spec(case), inputs)
        total, squares, errors, at_ties = torch.zeros(4, *wide["x"].shape, dtype=torch.float64)
        for e in inputs["ids"][inputs["ids"] >= 0].unique().tolist():
            chosen = inputs["ids"] == e
            tokens = chosen.any(1)
            weight = torch.where(chosen, wide["weights"], 0.0).sum(1, keepdim=True)[tokens]
            biases = zip(
                case.activation.inputs, wide["gate_up_bias"][e].split(case.width), strict=True
            )
            projected = (affine(wide["x"][tokens], matrices[part][e], b) for part, b in biases)
            a, a_error = self.activate(case, *chain(*projected))
            down, down_bias = matrices["down"][e], wide["down_bias"][e]
            if isinstance(down, QuantizedWeight) and down.format.quantizes_activations:
                a, distance = _open_roundings(a, a_error, case.dtype, down)
                y, y_error = affine(a, down, down_bias)
                for slab, rows in slabs(down) if distance.any() else ():
                    at_ties[tokens, slab] += weight.abs() * (distance @ rows.abs().T)
            else:
                a_error = a_error.hypot(2 * rounding_error(a, case.dtype))
                y, y_error = affine(a, down, down_bias, a_error)
            total[tokens] += weight * y
            squares[tokens] += (weight * y).square()
            errors[tokens] += (weight * y_error).square()
        error = errors.sqrt().hypot(sum_error(case.top_k, squares, total))
        return {"out": rounded_once(total, case.dtype, error + at_ties)}

    def activate(self, case: ExpertsCase, *projected: Tensor) -> tuple[Tensor, Tensor]:
        """The activation and what its fp32 value may be off by, given the same of each input."""
        (gate, gate_error, up, up_error), f = projected, case.activation
        assert isinstance(f, ClampedSwiGLU)
        gate, up = gate.clamp(max=f.limit), up.clamp(-f.limit, f.limit) + f.beta
        z, steepness = (f.alpha * gate * (1 + n * f.cubic * gate**2) for n in (1, 3))
        glu, slope = gate * z.sigmoid(), z.sigmoid() * (1 + steepness * (-z).sigmoid())
        roundings = (f.alpha != 1) + 5 * (f.cubic != 0)
        own = U32 * (8 + roundings * z.abs() * (-z).sigmoid()) * glu * up
        return glu * up, own.hypot(gate_error * slope * up).hypot(up_error * glu)


def _quantized_cases(
    format: WeightFormat, dtype: torch.dtype, thorough: bool
) -> Iterator[ExpertsCase]:
    case = partial(ExpertsCase, dtype, weights=format)
    yield case(9, hidden=300, width=176, up_scale=8.0)
    yield case(40, hidden=131, width=31, routing="any", bias=True, limit=0.75, strided=True)
    if thorough:
        for tokens in (0, 1, 13, 49, 97):
            yield case(tokens, hidden=130, width=130, routing="same")
        for width in around(_GATE_WIDTH, _PANEL, 128):
            yield case(5, width=width, experts=2, bias=True)
        yield case(15, hidden=1030, width=70, experts=2)
        yield case(15, hidden=130, width=1030, experts=2)
        yield case(14, extreme=True)


def _matrices(spec: ExpertsSpec, inputs: Tensors) -> dict[str, Weight]:
    each = reversed(list(zip(spec.parts, spec.formats, strict=True)))
    return {part: weight_in(inputs, part, format, spec.shape(part)[1]) for part, format in each}


def _open_roundings(
    a: Tensor, error: Tensor, dtype: torch.dtype, down: QuantizedWeight
) -> tuple[Tensor, Tensor]:
    """`a` in `dtype`, and how far from its own its quantized value may be."""
    ends = (down.to_stored(a + e).to(dtype).float() for e in (0, -error, error))
    centre, low, high = (in_groups(end, down.format.block) for end in ends)
    least = torch.where(low * high > 0, low.abs().minimum(high.abs()), 0).amax(-1, keepdim=True)
    most = low.abs().maximum(high.abs()).amax(-1, keepdim=True)

    def quantized(x: Tensor, largest: Tensor) -> Tensor:
        codes, scale = to_int8(x, largest)
        return codes.double() * scale

    exact = quantized(centre, centre.abs().amax(-1, keepdim=True))
    outcomes = torch.stack([quantized(x, top) for x in (low, high) for top in (least, most)])
    distance = (outcomes - exact).abs().amax(0).flatten(1)[:, : a.shape[1]]
    return a.to(dtype).double(), down.from_stored(distance)


def _choices(case: ExpertsCase, rng: torch.Generator) -> Tensor:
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
