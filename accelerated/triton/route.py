"""The routers. A program takes `ROWS` tokens, each a row of `GROUPS` runs of `MEMBERS` places.

Those two are padded to powers of two; a router without groups has one run. Scores are computed in
fp64, as a GPU's fp32 exponential loses more the larger its argument is.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from ...reference.ops.route import Grouping, RouteSpec
from ..tensors import dense
from .bindable import WARP_ELEMENTS, Bindable, tile_for

_NEVER = tl.constexpr(float("-inf"))
#: Below the rank of any key.
_NO_RANK = tl.constexpr(-(2**63))


@dataclass(frozen=True)
class Router:
    """A compile-time argument."""

    experts: int
    top_k: int
    renormalize: bool
    grouped: bool
    #: Experts in a group.
    size: int
    top_groups: int
    sigmoid: bool
    least_total: float


class Route(Bindable):
    spec: RouteSpec

    def bind(
        self, logits: Tensor, ids: Tensor, weights: Tensor, bias: Tensor | None = None
    ) -> Callable[[], None]:
        spec, tokens, check = self.spec, len(logits), partial(dense, device=self._device)
        check("logits", logits, torch.float32, tokens, spec.experts)
        check("ids", ids, torch.int32, tokens, spec.top_k)
        check("weights", weights, torch.float32, tokens, spec.top_k)
        if bias is not None:
            check("bias", bias, torch.float32, spec.experts)
        grouping = spec.grouping or Grouping(1, 1, sigmoid=False)
        size = spec.experts // grouping.groups
        router = Router(
            spec.experts,
            spec.top_k,
            spec.renormalize,
            spec.grouping is not None,
            size,
            grouping.top_groups,
            grouping.sigmoid,
            float(grouping.least_total),
        )
        groups, members = next_power_of_2(grouping.groups), next_power_of_2(size)
        # Each choice is a reduction, which within one warp needs no barrier.
        height, _, warps = tile_for(groups * members, WARP_ELEMENTS // 2)
        arguments = logits, bias, ids, weights, tokens, float(grouping.scale), router
        tile = height, groups, members
        return self._launch(route, cdiv(tokens, height), *arguments, *tile, warps=warps)


@triton.jit(do_not_specialize=("count",))
def route(
    logits: tl.tensor,
    bias: tl.tensor | None,
    ids: tl.tensor,
    weights: tl.tensor,
    count: tl.tensor,
    scale: tl.tensor,
    R: tl.constexpr,
    ROWS: tl.constexpr,
    GROUPS: tl.constexpr,
    MEMBERS: tl.constexpr,
) -> None:
    tokens = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = tl.arange(0, GROUPS * MEMBERS)[None, :]
    experts = columns // MEMBERS * R.size + columns % MEMBERS
    real = (columns % MEMBERS < R.size) & (experts < R.experts)
    x = tl.load(logits + tokens * R.experts + experts, mask=real & (tokens < count), other=0.0)
    if R.grouped:
        scores = 1 / (1 + tl.exp(-x.to(tl.float64))) if R.sigmoid else _softmax(x, real)
        keys = scores.to(tl.float32)
        if bias is not None:
            keys += tl.load(bias + experts, mask=real, other=0.0)
        ranks = tl.where(real, _ranks(keys, experts), _NO_RANK)
        ranks = _in_best_groups(keys, ranks, bias is not None, R, ROWS, GROUPS, MEMBERS)
        places = _places(ranks, R.top_k)
        if R.renormalize:
            scores /= tl.sum(tl.where(places >= 0, scores, 0.0), 1)[:, None] + R.least_total
        scores *= scale
    else:
        places = _places(tl.where(real, _ranks(x, experts), _NO_RANK), R.top_k)
        scores = _softmax(x, places >= 0 if R.renormalize else real)
    at, chosen = tokens * R.top_k + places, (places >= 0) & (tokens < count)
    tl.store(ids + at, experts, mask=chosen)
    tl.store(weights + at, scores.to(tl.float32), mask=chosen)


@triton.jit
def _softmax(x: tl.tensor, among: tl.tensor) -> tl.tensor:
    peak = tl.max(tl.where(among & (x == x), x, _NEVER), 1)[:, None]
    terms = tl.where(among, tl.exp(x.to(tl.float64) - peak.to(tl.float64)), 0.0)
    return terms / tl.sum(terms, 1)[:, None]


@triton.jit
def _ranks(keys: tl.tensor, ids: tl.tensor) -> tl.tensor:
    """Distinct integers in the keys' order. NaN is the highest, and of equals the lowest id."""
    bits = keys.to(tl.int32, bitcast=True)
    order = tl.where(keys == keys, tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits), 0x7FFFFFFF)
    return (order.to(tl.int64) << 32) - ids


@triton.jit
def _places(ranks: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """0, 1, ... for the `COUNT` highest of each row, and -1 for the rest."""
    places = tl.full(ranks.shape, -1, tl.int32)
    for place in range(COUNT):
        best = ranks == tl.max(ranks, 1)[:, None]
        places, ranks = tl.where(best, place, places), tl.where(best, _NO_RANK, ranks)
    return places


@triton.jit
def _in_best_groups(
    keys: tl.tensor,
    ranks: tl.tensor,
    BIASED: tl.constexpr,
    R: tl.constexpr,
    ROWS: tl.constexpr,
    GROUPS: tl.constexpr,
    MEMBERS: tl.constexpr,
) -> tl.tensor:
    """`ranks`, without those of the groups that are not kept."""
    by_group = tl.reshape(ranks, [ROWS * GROUPS, MEMBERS])
    leading = _places(by_group, 2 if BIASED and R.size > 1 else 1) >= 0
    sums = tl.sum(tl.where(leading, tl.reshape(keys, [ROWS * GROUPS, MEMBERS]), 0.0), 1)
    groups = tl.arange(0, GROUPS)[None, :]
    group_ranks = _ranks(tl.reshape(sums, [ROWS, GROUPS]), groups)
    kept = _places(tl.where(groups * R.size < R.experts, group_ranks, _NO_RANK), R.top_groups)
    by_group = tl.where(tl.reshape(kept, [ROWS * GROUPS, 1]) >= 0, by_group, _NO_RANK)
    return tl.reshape(by_group, [ROWS, GROUPS * MEMBERS])
