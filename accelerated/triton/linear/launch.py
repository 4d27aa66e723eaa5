"""Launches Triton's linear layer. A bound call can be captured in a graph once it has run."""

from collections.abc import Callable

import torch
from torch import Tensor

from ....reference.formats.weight_formats import Weight
from ....reference.ops.head_linear import HeadLinearSpec
from ....reference.ops.linear import LinearSpec
from ...tensors import check_head_linear, check_linear
from ..interpreter_safe import launching_on
from ..product.matrices import Matrices
from ..product.shape import shape_for
from . import kernels


class Linear:
    def __init__(self, spec: LinearSpec, device: torch.device) -> None:
        self.spec = spec
        sizes = spec.out_features, spec.in_features
        self._matrix = Matrices(1, *sizes, spec.dtype, spec.weights, device)

    def load(self, weight: Weight, first: int = 0) -> None:
        self._matrix.write(0, weight, first)

    def load_bias(self, bias: Tensor) -> None:
        self._matrix.bias.copy_(bias)

    def rows(self, ids: Tensor) -> Tensor:
        return self._matrix.read(ids)

    def bind(self, x: Tensor, out: Tensor, scale: float = 1.0) -> Callable[[], None]:
        check_linear(self.spec, x, out, self._matrix.device)
        return _launch(self.spec, self._matrix, x, out, float(scale))


class HeadLinear:
    def __init__(self, spec: HeadLinearSpec, device: torch.device) -> None:
        self.spec = spec
        sizes = spec.heads, spec.out_features, spec.in_features
        self._matrices = Matrices(*sizes, spec.dtype, spec.weights, device)

    def load(self, head: int, weight: Weight) -> None:
        self._matrices.write(head, weight)

    def bind(self, x: Tensor, out: Tensor) -> Callable[[], None]:
        check_head_linear(self.spec, x, out, self._matrices.device)
        return _launch(self.spec, self._matrices, x, out, 1.0)


def _launch(
    spec: LinearSpec | HeadLinearSpec, matrices: Matrices, x: Tensor, out: Tensor, scale: float
) -> Callable[[], None]:
    shape = shape_for(spec.weights, spec.dtype, tokens := len(x))
    grid = *matrices.grid(-(-tokens // shape.tokens), shape), len(matrices.bias)
    rest = matrices.weights, out, out.stride(0), tokens, matrices.features, scale, shape

    def call() -> None:
        if tokens:
            with launching_on(matrices.device):
                kernels.linear[grid](matrices.inputs(x.flatten(0, -2)), *rest, **shape.options())

    return call
