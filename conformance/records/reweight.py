"""The experts' gains on a router's weights. Each result is one product, rounded to fp32."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from ...ops.op import Arguments
from ...reference.ops.reweight import ReweightSpec
from ..harness import real_sizes as real
from ..harness.budget import Expected, rounded_once
from ..harness.record import Case, Record, Tensors
from .shared.values import LANES, around, normal


@dataclass(frozen=True)
class ReweightCase(Case):
    tokens: int
    experts: int
    top_k: int


class ReweightRecord(Record[ReweightCase]):
    op = "reweight"
    per_token = ("ids", "weights")

    def cases(self) -> Iterator[ReweightCase]:
        yield from (ReweightCase(tokens, 128, 8) for tokens in (0, 1, 70))
        yield from (ReweightCase(5, size, size, strided=True) for size in around(*LANES))

    def large_cases(self) -> dict[str, ReweightCase]:
        return {
            "tokens": ReweightCase(real.TOKENS, 8, 2),
            "experts": ReweightCase(9, real.ROUTED_EXPERTS, real.TOP_K),
        }

    def spec(self, case: ReweightCase) -> ReweightSpec:
        return ReweightSpec(case.experts)

    def case_of(self, spec: ReweightSpec, call: Arguments) -> ReweightCase:
        return ReweightCase(len(call["ids"]), spec.experts, call["ids"].shape[1])

    def inputs(self, case: ReweightCase, rng: torch.Generator) -> Tensors:
        shape = case.tokens, case.top_k
        return {
            "ids": torch.randint(-1, case.experts, shape, generator=rng, dtype=torch.int32),
            "weights": torch.rand(shape, generator=rng),
            "gains": normal(rng, torch.float32, case.experts),
        }

    def expected(self, case: ReweightCase, inputs: Tensors) -> dict[str, Expected]:
        gains = torch.cat([inputs["gains"].double(), torch.ones(1)])[inputs["ids"].long()]
        exact = inputs["weights"] * gains
        return {"weights": rounded_once(exact, torch.float32, torch.zeros_like(exact))}


RECORD = ReweightRecord()
