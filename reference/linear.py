from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from .precision import widen, without_autocast

_WIDENED_AT_ONCE = 1 << 20  # weights; a wide copy of a whole LM head would take gigabytes


@dataclass(frozen=True)
class LinearSpec:
    op: ClassVar[str] = "linear"
    in_features: int
    out_features: int
    #: Of the activations and the weights.
    dtype: torch.dtype


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, scale: float = 1.0) -> Tensor:
    """(x Wᵀ + bias) * scale.

    x: [tokens, in]; weight: [out, in]; bias: [out]. Returns [tokens, out], not yet rounded: the
    caller rounds once, to x's dtype or to fp32. No tokens give an empty result.
    """
    x = widen(x)
    slabs = weight.split(max(1, _WIDENED_AT_ONCE // weight.shape[1]))
    with without_autocast(x):
        y = torch.cat([x @ slab.to(x.dtype).T for slab in slabs], dim=1)
    return (y if bias is None else y + bias.to(y.dtype)) * scale
