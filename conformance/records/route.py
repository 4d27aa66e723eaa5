"""Routing.

The ids must be exact: every kernel compares the same fp32 logits, and ties go to the lowest id.

Budget: a weight is exp(logit - best) / total. Subtracting costs it U32 |logit - best|, which on
any weight is less than U32 of the best one. exp may lose 2 U32 above the line and 2 below it, the
total of n positive terms sqrt(n) / 2 U32, and the quotient is rounded once.

Grouped routing ranks computed scores, so of two that are within `_NEAR` of each other either may
come first. A row whose choice turns on such a pair has no one right answer: a seeded one is
drawn again, and in a real one the oracle takes the kernel's side. Equal logits with equal biases
are a true tie, which still goes to the lowest id.

Its budget: a sigmoid loses 2 U32 in exp above the line and 2 below it, and 2 more in roundings. A
softmax loses what is said above, with U32 |logit - best| on each score, since the bias may pass the
best over. Renormalizing adds the weighted mean of those errors, the sum's and the quotient's, and
the scale and its product are rounded.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ...ops.op import Arguments
from ...reference.ops.route import Grouping, RouteSpec
from ..harness import real_sizes as real
from ..harness.budget import U32, Expected, rounded_once
from ..harness.record import Case, Record, Tensors
from .shared.values import LANES, activations, around, normal

#: A share of a key's terms, and at least four times what fp32 loses of them in these cases.
_NEAR = 2.0**-16


@dataclass(frozen=True)
class RouteCase(Case):
    renormalize: bool
    tokens: int
    experts: int
    top_k: int
    logits: Literal["normal", "tied", "wide", "masked", "extreme", "nan", "low"] = "normal"
    grouping: Grouping | None = None
    bias: bool = False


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
        yield from _grouped_cases()

    def large_cases(self) -> dict[str, RouteCase]:
        kimi = Grouping(1, 1, True, 2.827)
        return {
            "tokens": RouteCase(True, real.TOKENS, 8, 2),
            "experts": RouteCase(False, 9, real.ROUTED_EXPERTS, 8),
            "top-k": RouteCase(True, 9, 128, real.TOP_K),
            "group size": RouteCase(True, 9, real.EXPERTS, real.TOP_K, grouping=kimi, bias=True),
        }

    def spec(self, case: RouteCase) -> RouteSpec:
        return RouteSpec(case.experts, case.top_k, case.renormalize, case.grouping)

    def inputs(self, case: RouteCase, rng: torch.Generator) -> Tensors:
        if not case.grouping:
            return {"logits": _logits(case, rng, case.tokens)}
        bias = normal(rng, torch.float32, case.experts, std=0.3)
        bias = (bias.round() / 4 if case.logits == "tied" else bias) - 1  # every key is negative
        inputs = {"bias": bias} if case.bias else {}
        logits = torch.empty(0, case.experts, dtype=torch.float32)
        while (lacking := case.tokens - len(logits)) > 0:
            drawn = _logits(case, rng, lacking)
            choices = _choices(case, case.grouping, {"logits": drawn, **inputs})
            logits = torch.cat([logits, drawn[torch.tensor([c.clear for c in choices])]])
        return {"logits": logits, **inputs}

    def case_of(self, spec: RouteSpec, call: Arguments) -> RouteCase:
        return RouteCase(tokens=len(call["logits"]), bias=call["bias"] is not None, **vars(spec))

    def at_near_ties(
        self, case: RouteCase, inputs: Tensors, outputs: Tensors, expected: Mapping[str, Expected]
    ) -> Mapping[str, Expected]:
        ids, grouping = expected["ids"].value, case.grouping
        if not grouping or torch.equal(ids, outputs["ids"]):
            return expected
        choices, favoured = list(_choices(case, grouping, inputs)), outputs["ids"].tolist()
        nudged = _choices(case, grouping, inputs, favoured)
        best = [
            its.ids if its.ids == wanted and not ours.clear else ours.ids
            for ours, its, wanted in zip(choices, nudged, favoured, strict=True)
        ]
        return _expected_in_groups(case, grouping, inputs["logits"], best)

    def expected(self, case: RouteCase, inputs: Tensors) -> dict[str, Expected]:
        if case.grouping:
            best = [choice.ids for choice in _choices(case, case.grouping, inputs)]
            return _expected_in_groups(case, case.grouping, inputs["logits"], best)
        logits = inputs["logits"].double()
        best = [_ranking(row)[: case.top_k] for row in logits.tolist()]
        ids = torch.tensor(best, dtype=torch.int64).view(-1, case.top_k)
        terms = (logits - logits.amax(1, keepdim=True)).exp()
        summed = terms.gather(1, ids) if case.renormalize else terms
        weights = terms.gather(1, ids) / summed.sum(1, keepdim=True)
        error = (5 + math.sqrt(summed.shape[1]) / 2) * U32 * weights
        return {"ids": Expected(ids.int()), "weights": rounded_once(weights, torch.float32, error)}


def _grouped_cases() -> Iterator[RouteCase]:
    for tokens in (0, 1, 12):  # DeepSeek-V3's; the last is enough to be shared between threads
        yield RouteCase(True, tokens, 256, 8, grouping=Grouping(8, 4, True, 2.5), bias=True)
    yield RouteCase(False, 5, 160, 6, grouping=Grouping(8, 3, False, 16.0))  # DeepSeek-V2's
    lfm2 = Grouping(1, 1, True, least_total=1e-6)  # which shows only beside low scores
    yield RouteCase(True, 9, 32, 4, "low", lfm2, bias=True)
    for sigmoid, bias in ((True, True), (True, False), (False, True), (False, False)):
        case = partial(RouteCase, sigmoid == bias, bias=bias)
        for experts in (1, 7, 17):
            one, singles = Grouping(1, 1, sigmoid), Grouping(experts, min(experts, 5), sigmoid)
            yield case(3, experts, min(experts, 4), grouping=one, strided=True)
            yield case(3, experts, min(experts, 4), grouping=singles)
        yield case(9, 15, 6, grouping=Grouping(5, 2, sigmoid, 0.3))
        for logits in ("tied", "masked", "nan"):
            yield case(14, 21, 4, logits, Grouping(7, 3, sigmoid))


def _logits(case: RouteCase, rng: torch.Generator, tokens: int) -> Tensor:
    extreme = case.logits == "extreme"
    logits = activations(rng, torch.float32, tokens, case.experts, extreme=extreme)
    if case.logits == "tied":
        logits = logits.round()
    elif case.logits == "wide":
        logits = logits * 60 - 500
    elif case.logits == "low":
        logits = logits - 12
    elif case.logits == "masked":
        logits[logits < 0.5] = -torch.inf
        logits[0], logits[1:2, 3] = -torch.inf, torch.inf
    elif case.logits == "nan":
        logits = logits * 4
        logits[logits < -7] = torch.nan
    return logits


def _ranking(logits: list[float]) -> list[int]:
    ids = range(len(logits))
    return sorted(ids, key=lambda e: (0, 0.0) if math.isnan(logits[e]) else (1, -logits[e]))


class _Term(NamedTuple):
    """An expert's part in a key."""

    logit: float
    score: float
    bias: float


class _Choice(NamedTuple):
    ids: list[int]
    #: Whether rounding cannot change it.
    clear: bool


def _best(keys: Sequence[Sequence[_Term]], count: int) -> _Choice:
    values = [sum(term.score + term.bias for term in key) for key in keys]
    order = _ranking(values)

    def near(a: int, b: int) -> bool:
        size = sum(term.score + abs(term.bias) for term in (*keys[a], *keys[b]))
        return keys[a] != keys[b] and abs(values[a] - values[b]) <= _NEAR * size

    # The last one chosen must also be clear of all the rest, which true ties may stand between.
    last = order[count - 1]
    pairs = *pairwise(order[:count]), *((last, other) for other in order[count:])
    return _Choice(order[:count], not any(near(a, b) for a, b in pairs))


def _scores(logits: Tensor, grouping: Grouping) -> Tensor:
    if grouping.sigmoid:
        return 1 / (1 + (-logits.double()).exp())
    terms = (logits.double() - logits.amax(1, keepdim=True)).exp()
    return terms / terms.sum(1, keepdim=True)


def _nudged(terms: list[_Term], favoured: list[int]) -> list[_Term]:
    """Each key, moved by up to half of `_NEAR` towards the choice of `favoured`, in its order."""
    shares = {expert: 1 - rank / len(favoured) for rank, expert in enumerate(favoured)}
    return [
        term._replace(
            bias=term.bias + shares.get(e, -1) * _NEAR / 2 * (term.score + abs(term.bias))
        )
        for e, term in enumerate(terms)
    ]


def _choices(
    case: RouteCase, grouping: Grouping, inputs: Tensors, favoured: Sequence[list[int]] = ()
) -> Iterator[_Choice]:
    logits, size = inputs["logits"], case.experts // grouping.groups
    bias = inputs["bias"].tolist() if case.bias else [0.0] * case.experts
    for i, scores in enumerate(_scores(logits, grouping).tolist()):
        terms = list(map(_Term, logits[i].tolist(), scores, bias))
        terms = _nudged(terms, favoured[i]) if favoured else terms
        runs = [terms[first : first + size] for first in range(0, case.experts, size)]
        ranked = [[run[e] for e in _ranking([t.score + t.bias for t in run])] for run in runs]
        groups = _best([run[: 1 + case.bias] for run in ranked], grouping.top_groups)
        candidates = [e for e in range(case.experts) if e // size in groups.ids]
        chosen = _best([[terms[e]] for e in candidates], case.top_k)
        yield _Choice([candidates[i] for i in chosen.ids], groups.clear and chosen.clear)


def _expected_in_groups(
    case: RouteCase, grouping: Grouping, logits: Tensor, best: list[list[int]]
) -> dict[str, Expected]:
    ids = torch.tensor(best, dtype=torch.int64).view(-1, case.top_k)
    weights = _scores(logits, grouping).gather(1, ids)
    lost = torch.full_like(weights, 6)
    if not grouping.sigmoid:
        below = (logits.amax(1, keepdim=True) - logits.gather(1, ids)).where(weights > 0, 0)
        lost += math.sqrt(case.experts) / 2 + below
    if case.renormalize:
        weights = weights / (weights.sum(1, keepdim=True) + grouping.least_total)
        lost += (lost * weights).sum(1, keepdim=True) + math.sqrt(case.top_k) / 2 + 2
    weights = weights * grouping.scale
    error = (lost + 1) * U32 * weights
    return {"ids": Expected(ids.int()), "weights": rounded_once(weights, torch.float32, error)}


RECORD = RouteRecord()
