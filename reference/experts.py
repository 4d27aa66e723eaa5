from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from .linear import linear
from .precision import widen


@dataclass(frozen=True)
class ExpertsSpec:
    op: ClassVar[str] = "experts"
    experts: int
    hidden: int
    intermediate: int
    #: Of the activations and the weights.
    dtype: torch.dtype


def experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
) -> Tensor:
    """For each token, the weighted sum of its experts' down(silu(gate(x)) * up(x)).

    x: [tokens, H]; ids, weights: [tokens, top_k]; gate_up: [E, 2I, H], gate rows first;
    down: [E, H, I]; biases: [E, 2I] and [E, H]. An id of -1 adds nothing, whatever its weight.
    Returns [tokens, H]; no tokens give an empty result. The activation and the result are rounded
    to x's dtype.
    """
    total = torch.zeros_like(widen(x))
    for e in ids[ids >= 0].unique().tolist():
        token, rank = torch.where(ids == e)
        gate, up = linear(x[token], gate_up[e], _of(gate_up_bias, e)).chunk(2, dim=1)
        activation = (torch.nn.functional.silu(gate) * up).to(x.dtype)
        y = linear(activation, down[e], _of(down_bias, e))
        total.index_add_(0, token, y * weights[token, rank, None].to(y.dtype))
    return total.to(x.dtype)


def _of(bias: Tensor | None, expert: int) -> Tensor | None:
    return None if bias is None else bias[expert]
