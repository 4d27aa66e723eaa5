"""Routing.

The ids must be exact: every kernel compares the same fp32 logits, and ties go to the lowest id.

Budget: a weight is exp(logit - best) / total. Subtracting costs it U32 |logit - best|, which on
any weight is less than U32 of the best one. exp may lose 2 U32 above the line and 2 below it, the
total of n positive terms sqrt(n) / 2 U32, and the quotient is rounded once.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch

from ...ops.interfaces import Bound, RouteKernel
from ...reference.route import RouteSpec
from ..budget import U32, Expected, rounded_once
from ..buffers import Buffers
from ..record import Case, Record, Tensors
from ..values import LANES, activations, around


@dataclass(frozen=True)
class RouteCase(Case):
    renormalize: bool
    tokens: int
    experts: int
    top_k: int
    logits: Literal["normal", "tied", "wide", "masked", "extreme"] = "normal"


class RouteRecord(Record[RouteCase]):
    op = "route"
    per_token = ("logits",)

    def cases(self) -> Iterator[RouteCase]:
        for renormalize in (True, False):
            case = partial(RouteCase, renormalize)
            for tokens in (0, 1, 200):  # the last is enough to be shared between threads
                yield case(tokens, 32, 8)
            for experts in (*around(*LANES), 128):
                yield case(5, experts, min(experts, 4), strided=True)
            yield case(9, 20, 1)
            yield case(9, 20, 20)
            for logits in ("tied", "wide", "masked", "extreme"):
                yield case(14, 19, 6, logits)

    def spec(self, case: RouteCase) -> RouteSpec:
        return RouteSpec(case.experts, case.top_k, case.renormalize)

    def inputs(self, case: RouteCase, rng: torch.Generator) -> Tensors:
        extreme = case.logits == "extreme"
        logits = activations(rng, torch.float32, case.tokens, case.experts, extreme=extreme)
        if case.logits == "tied":
            logits = logits.round()
        elif case.logits == "wide":
            logits = logits * 60 - 500
        elif case.logits == "masked":
            logits[logits < 0.5] = -torch.inf
            logits[0], logits[1, 3] = -torch.inf, torch.inf
        return {"logits": logits}

    def bind(
        self, kernel: RouteKernel, case: RouteCase, inputs: Tensors, buffers: Buffers
    ) -> Bound:
        logits = buffers.input("logits", inputs["logits"])
        shape = len(logits), case.top_k
        ids = buffers.output("ids", shape, torch.int32)
        return kernel.bind(logits, ids, buffers.output("weights", shape, torch.float32))

    def expected(self, case: RouteCase, inputs: Tensors) -> dict[str, Expected]:
        logits = inputs["logits"].double()
        best = [_ranking(row)[: case.top_k] for row in logits.tolist()]
        ids = torch.tensor(best, dtype=torch.int64).view(-1, case.top_k)
        terms = (logits - logits.amax(1, keepdim=True)).exp()
        summed = terms.gather(1, ids) if case.renormalize else terms
        weights = terms.gather(1, ids) / summed.sum(1, keepdim=True)
        error = (5 + math.sqrt(summed.shape[1]) / 2) * U32 * weights
        return {"ids": Expected(ids.int()), "weights": rounded_once(weights, torch.float32, error)}


def _ranking(logits: list[float]) -> list[int]:
    ids = range(len(logits))
    return sorted(ids, key=lambda e: (0, 0.0) if math.isnan(logits[e]) else (1, -logits[e]))


RECORD = RouteRecord()
