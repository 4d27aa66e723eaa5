from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from ..formats.weight_formats import Weight, Weighted, WeightFormat
from .linear import linear


@dataclass(frozen=True)
class HeadLinearSpec(Weighted):
    op: ClassVar[str] = "head_linear"
    heads: int
    in_features: int
    out_features: int
    #: Of the activations.
    dtype: torch.dtype
    weights: WeightFormat | None = None


def head_linear(x: Tensor, weight: Weight) -> Tensor:
    """`linear` with a matrix for each head.

    x: [tokens, heads, in]; weight: [heads, out, in]. Returns [tokens, heads, out], rounded once to
    x's dtype.
    """
    each = [linear(x[:, head], weight[head]) for head in range(len(weight))]
    return torch.stack(each, dim=1).to(x.dtype)
