from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Annotated

import torch
from torch import Tensor

from ...reference.formats.weight_formats import Weight, empty_weight
from ...reference.ops.head_linear import HeadLinearSpec, head_linear
from ..op import Arguments, Bound, Implementation, Op, Reads, Writes
from ..small_cases import BATCHES, depth, random, weight

__all__ = ["HeadLinearKernel", "HeadLinearSpec"]


class HeadLinearKernel(Implementation):
    spec: HeadLinearSpec

    def __init__(self, spec: HeadLinearSpec, device: torch.device) -> None:
        super().__init__(spec, device)
        shape = spec.heads, spec.out_features, spec.in_features
        self._weight = empty_weight(spec.weights, spec.dtype, shape, device)

    def load(self, head: int, weight: Weight) -> None:
        """Takes one head's [out_features, in_features], in the spec's format."""
        self._weight[head] = weight

    def bind(
        self,
        x: Annotated[Tensor, Reads("tokens heads in_features", strided=True)],
        out: Annotated[Tensor, Writes("tokens heads out_features", strided=True)],
    ) -> Bound:
        return lambda: out.copy_(head_linear(x, self._weight))

    def _loaded(self) -> Mapping[str, Weight]:
        return {"weight": self._weight}


class HeadLinearOp(Op):
    reference = HeadLinearKernel

    def stand_ins(self, spec: HeadLinearSpec) -> list[HeadLinearSpec]:
        return [replace(spec, heads=3, in_features=depth(spec), out_features=48)]

    def small_case(
        self, kernel: HeadLinearKernel, spec: HeadLinearSpec, device: torch.device
    ) -> Iterator[Arguments]:
        for head in range(spec.heads):
            shape = spec.out_features, spec.in_features
            kernel.load(head, weight(spec.weights, spec.dtype, device, head, *shape))
        for rows in BATCHES:
            yield {"x": random(spec.dtype, device, rows, spec.heads, spec.in_features)}
