from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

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
    #: The format of each of the `parts`, if they differ. `weights` is then the first.
    mix: tuple[WeightFormat | None, ...] = ()

    @property
    def parts(self) -> tuple[str, ...]:
        return *self.activation.inputs, "down"

    @property
    def formats(self) -> tuple[WeightFormat | None, ...]:
        return self.mix or (self.weights,) * len(self.parts)

    def in_formats(self, formats: Sequence[WeightFormat | None]) -> Self:
        return replace(self, weights=formats[0], mix=tuple(formats) * (len(set(formats)) > 1))

    def shape(self, part: str) -> tuple[int, int]:
        """Of one expert's matrix."""
        wide = self.intermediate, self.hidden
        return wide[::-1] if part == "down" else wide

    @property
    def gate_is_apart(self) -> bool:
        """Whether the gate and the up cannot be rows of one matrix."""
        *inputs, _ = self.formats
        return len(inputs) > 1 and (
            inputs[0] != inputs[1] or bool(inputs[0] and inputs[0].reordered)
        )


@dataclass(frozen=True)
class UngatedExpertsSpec(ExpertsSpec):
    op: ClassVar[str] = "ungated_experts"
    activation: SquaredRelu = SQUARED_RELU  # type: ignore[assignment]


def experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Sequence[Weight],
    down: Weight,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: Activation = SILU,
) -> Tensor:
    """For each token, the weighted sum of its experts' down(activation(gate(x), up(x))).

    x: [tokens, H]; ids, weights: [tokens, top_k]; gate_up: two of [E, I, H];
    down: [E, H, I]; biases: [E, 2I] and [E, H]. An id of -1 adds nothing, whatever its weight.
    Returns [tokens, H]; no tokens give an empty result. The activation and the result are rounded
    to x's dtype. Each projection rounds its input as `linear` does. Where the activation takes no
    gate, gate_up and its bias have only the up's.
    """
    total = torch.zeros_like(widen(x))
    for e in ids[ids >= 0].unique().tolist():
        token, rank = torch.where(ids == e)
        projected = torch.cat([linear(x[token], weight[e]) for weight in gate_up], dim=1)
        if gate_up_bias is not None:
            projected += gate_up_bias[e].to(projected.dtype)
        activated = activation(*projected.chunk(len(gate_up), dim=1))
        y = linear(activated.to(x.dtype), down[e], None if down_bias is None else down_bias[e])
        total.index_add_(0, token, y * weights[token, rank, None].to(y.dtype))
    return total.to(x.dtype)
