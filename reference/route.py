from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from .precision import widen


@dataclass(frozen=True)
class RouteSpec:
    op: ClassVar[str] = "route"
    experts: int
    top_k: int
    renormalize: bool


def route(logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    """Each token's best experts, and their softmax weights.

    logits: [tokens, experts]. Returns int32 ids and unrounded weights, both [tokens, top_k] and
    best first. Ties go to the lowest id, and NaN ranks highest. With `renormalize` the softmax is
    over the chosen experts, otherwise over all.
    """
    logits = widen(logits)
    ids = logits.argsort(dim=1, descending=True, stable=True)[:, :top_k]
    weights = logits.gather(1, ids).softmax(1) if renormalize else logits.softmax(1).gather(1, ids)
    return ids.to(torch.int32), weights
