"""Launches Triton's linear layer. A bound call can be captured in a graph once it has run."""

from collections.abc import Callable

import torch
from torch import Tensor

from ....reference.formats.weight_formats import Weight
from ....reference.ops.linear import LinearSpec
from ...tensors import check_linear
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
        spec, matrix, tokens = self.spec, self._matrix, len(x)
        check_linear(spec, x, out, matrix.device)
        shape = shape_for(spec.weights, spec.dtype, tokens)
        grid = matrix.grid(-(-tokens // shape.tokens), shape)
        rest = matrix.weights, out, out.stride(0), tokens, matrix.features, float(scale), shape

        def call() -> None:
            if tokens:
                with launching_on(matrix.device):
                    kernels.linear[grid](matrix.inputs(x), *rest, **shape.options())

        return call
