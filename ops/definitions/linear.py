from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Annotated

import torch
from torch import Tensor

from ...reference.formats.weight_formats import Weight, empty_weight, values_of
from ...reference.ops.linear import LinearSpec, linear
from ..op import Arguments, Bound, Implementation, Op, Reads, Writes
from ..small_cases import BATCHES, depth, random, weight

__all__ = ["LinearKernel", "LinearSpec"]


class LinearKernel(Implementation):
    spec: LinearSpec

    def __init__(self, spec: LinearSpec, device: torch.device) -> None:
        super().__init__(spec, device)
        shape = spec.out_features, spec.in_features
        self._weight = empty_weight(spec.weights, spec.dtype, shape, device)
        self._bias: Tensor | None = None

    def load(self, weight: Weight, first: int = 0) -> None:
        """Takes the weight's rows, in the spec's format, from row `first` on."""
        self._weight[first : first + len(weight)] = weight

    def load_bias(self, bias: Tensor) -> None:
        self._bias = bias.clone()

    def rows(self, ids: Tensor) -> Tensor:
        """These rows of the weight: a tied embedding needs no second copy."""
        return values_of(self._weight[ids])

    def bind(
        self,
        x: Annotated[Tensor, Reads("tokens in_features", strided=True)],
        out: Annotated[
            Tensor, Writes("tokens out_features", ("dtype", torch.float32), strided=True)
        ],
        scale: float = 1.0,
    ) -> Bound:
        return lambda: out.copy_(linear(x, self._weight, self._bias, scale))

    def _loaded(self) -> Mapping[str, Weight]:
        bias = torch.zeros(self.spec.out_features) if self._bias is None else self._bias
        return {"weight": self._weight, "bias": bias}


class LinearOp(Op):
    reference = LinearKernel

    def stand_ins(self, spec: LinearSpec) -> list[LinearSpec]:
        return [replace(spec, in_features=depth(spec), out_features=48)]

    def small_case(
        self, kernel: LinearKernel, spec: LinearSpec, device: torch.device
    ) -> Iterator[Arguments]:
        """Batches of each size, and then fp32 logits with a bias and a scale."""
        kernel.load(
            weight(spec.weights, spec.dtype, device, 0, spec.out_features, spec.in_features)
        )
        for rows in BATCHES:
            yield {"x": random(spec.dtype, device, rows, spec.in_features)}
        kernel.load_bias(4 * random(torch.float32, device, spec.out_features))
        x = random(spec.dtype, device, 1, spec.in_features)
        yield {"x": x, "out": x.new_ones(1, spec.out_features, dtype=torch.float32), "scale": 0.5}
