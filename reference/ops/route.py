from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from ..precision import widen


@dataclass(frozen=True)
class Grouping:
    """Experts lie in `groups` equal runs, and a token chooses within its `top_groups` best."""

    groups: int
    top_groups: int
    #: Whether a score is the sigmoid of its logit, and not the softmax of them all.
    sigmoid: bool
    #: Multiplies the weights.
    scale: float = 1.0
    #: Joins the sum that weights are divided by, so that scores of zero give weights of zero.
    least_total: float = 1e-20


@dataclass(frozen=True)
class RouteSpec:
    op: ClassVar[str] = "route"
    experts: int
    top_k: int
    renormalize: bool
    grouping: Grouping | None = None

    def __post_init__(self) -> None:
        reachable = self.experts
        if grouping := self.grouping:
            groups, kept = grouping.groups, grouping.top_groups
            if not 1 <= kept <= groups:
                raise ValueError(f"the best {kept} of {groups} groups cannot be kept")
            if self.experts % groups:
                raise ValueError(f"{self.experts} experts do not make {groups} equal groups")
            reachable = self.experts // groups * kept
        if not 1 <= self.top_k <= reachable:
            raise ValueError(f"a token can choose 1 to {reachable} experts, not {self.top_k}")


def route(logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    """Each token's best experts, and their softmax weights.

    logits: [tokens, experts]. Returns int32 ids and unrounded weights, both [tokens, top_k] and
    best first. Ties go to the lowest id, and NaN ranks highest. With `renormalize` the softmax is
    over the chosen experts, otherwise over all.
    """
    logits = widen(logits)
    ids = _best(logits, top_k)
    weights = logits.gather(1, ids).softmax(1) if renormalize else logits.softmax(1).gather(1, ids)
    return ids.to(torch.int32), weights


def route_in_groups(
    logits: Tensor, top_k: int, renormalize: bool, grouping: Grouping, bias: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """DeepSeek's router, with the shapes, the order and the ties of `route`. bias: [experts].

    Experts rank by score plus bias. Groups rank by their best expert or, given a bias, by the sum
    of their best two. The weights are the chosen experts' scores without the bias, divided by
    their sum if `renormalize`, and scaled.
    """
    scores = widen(logits).sigmoid() if grouping.sigmoid else widen(logits).softmax(1)
    keys = scores if bias is None else scores + bias.to(scores.dtype)
    grouped = keys.unflatten(1, (grouping.groups, -1))
    group_keys = grouped.gather(2, _best(grouped, 1 if bias is None else 2)).sum(2)
    kept = _best(group_keys, grouping.top_groups).sort().values
    members = torch.arange(keys.shape[1], device=keys.device).view(grouping.groups, -1)
    candidates = members[kept].flatten(1)
    ids = candidates.gather(1, _best(keys.gather(1, candidates), top_k))
    weights = scores.gather(1, ids)
    if renormalize:
        weights = weights / (weights.sum(1, keepdim=True) + grouping.least_total)
    return ids.to(torch.int32), weights * grouping.scale


def _best(keys: Tensor, count: int) -> Tensor:
    return keys.argsort(dim=-1, descending=True, stable=True)[..., :count]
