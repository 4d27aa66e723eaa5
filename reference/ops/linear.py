from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from ..formats.weight_formats import QuantizedWeight, Weight, Weighted, WeightFormat, values_of
from ..precision import widen, without_autocast

_WIDENED_AT_ONCE = 1 << 20  # weights; a wide copy of a whole LM head would take gigabytes


@dataclass(frozen=True)
class LinearSpec(Weighted):
    op: ClassVar[str] = "linear"
    in_features: int
    out_features: int
    #: Of the activations.
    dtype: torch.dtype
    weights: WeightFormat | None = None


def linear(x: Tensor, weight: Weight, bias: Tensor | None = None, scale: float = 1.0) -> Tensor:
    """(x Wᵀ + bias) * scale.

    x: [tokens, in]; weight: [out, in]; bias: [out]. Returns [tokens, out], not yet rounded: the
    caller rounds once, to x's dtype or to fp32. No tokens give an empty result. Quantized weights,
    but for fp8, first round x to integers.
    """
    x = weight.activations(x) if isinstance(weight, QuantizedWeight) else widen(x)
    step = max(1, _WIDENED_AT_ONCE // weight.shape[1])
    slabs = (weight[first : first + step] for first in range(0, len(weight), step))
    with without_autocast(x):
        y = torch.cat([x @ values_of(slab, x.dtype).T for slab in slabs], dim=1)
    return (y if bias is None else y + bias.to(y.dtype)) * scale
