from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from ..formats.weight_formats import Weight, Weighted, WeightFormat
from ..precision import widen
from .activation import SILU, SQUARED_RELU, Activation, ClampedSwiGLU, SquaredRelu
from .linear import linear


@dataclass(frozen=True)
class ExpertsSpec(Weighted):
    op: ClassVar[str] = "experts"
    experts: int
    hidden: int
    intermediate: int
    #: Of the activations.
    dtype: torch.dtype
    weights: WeightFormat | None = None
    activation: ClampedSwiGLU = SILU


@dataclass(frozen=True)
class UngatedExpertsSpec(ExpertsSpec):
    op: ClassVar[str] = "ungated_experts"
    activation: SquaredRelu = SQUARED_RELU  # type: ignore[assignment]


def experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Weight,
    down: Weight,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: Activation = SILU,
) -> Tensor:
    """For each token, the weighted sum of its experts' down(activation(gate(x), up(x))).

    x: [tokens, H]; ids, weights: [tokens, top_k]; gate_up: [E, 2I, H], gate rows first;
    down: [E, H, I]; biases: [E, 2I] and [E, H]. An id of -1 adds nothing, whatever its weight.
    Returns [tokens, H]; no tokens give an empty result. The activation and the result are rounded
    to x's dtype. An integer weight format quantizes the input of each projection. Where the
    activation takes no gate, gate_up and its bias have only the I up rows.
    """
    total = torch.zeros_like(widen(x))
    for e in ids[ids >= 0].unique().tolist():
        token, rank = torch.where(ids == e)
        projected = linear(x[token], gate_up[e], _of(gate_up_bias, e))
        activated = activation(*projected.chunk(len(activation.inputs), dim=1))
        y = linear(activated.to(x.dtype), down[e], _of(down_bias, e))
        total.index_add_(0, token, y * weights[token, rank, None].to(y.dtype))
    return total.to(x.dtype)


def _of(bias: Tensor | None, expert: int) -> Tensor | None:
    return None if bias is None else bias[expert]
