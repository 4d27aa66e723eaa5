"""Launches Triton's MoE layer.

Every grid and scratch size follows from the tensors' shapes, so a bound call can be captured in a
graph once it has run. It cannot raise for a bad id either: a token that names an expert that does
not exist gets NaN.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ....reference.formats.weight_formats import Weight
from ....reference.ops.experts import ExpertsSpec
from ...tensors import dense, rows
from ..interpreter_safe import launching_on
from ..product.matrices import Matrices
from ..product.shape import aligned, shape_for
from . import kernels
from .groups import FEW_PAIRS, Groups, group, tile_count


class Experts:
    def __init__(self, spec: ExpertsSpec, device: torch.device) -> None:
        self.spec = spec
        e, h, i = spec.experts, spec.hidden, spec.intermediate
        self._parts, formats = spec.activation.inputs, spec.formats
        #: The gate and the up, apart or as rows of one matrix by turns.
        self._inputs = [
            Matrices(
                e, i if spec.gate_is_apart else len(self._parts) * i, h, spec.dtype, one, device
            )
            for one in formats[: 1 + spec.gate_is_apart]
        ]
        self._down = Matrices(e, h, i, spec.dtype, formats[-1], device)
        numbers = list(map(float, vars(spec.activation).values()))
        self._activation = kernels.Activation(*numbers) if "gate" in self._parts else None

    def load(self, expert: int, part: str, weight: Weight) -> None:
        if part == "down":
            self._down.write(expert, weight)
        else:
            matrices, first, step = self._place(part)
            matrices.write(expert, weight, first, step)

    def load_bias(self, gate_up: Tensor | None, down: Tensor | None) -> None:
        if gate_up is not None:
            for part, bias in zip(self._parts, gate_up.chunk(len(self._parts), 1), strict=True):
                matrices, first, step = self._place(part)
                matrices.bias[:, first::step] = bias
        if down is not None:
            self._down.bias.copy_(down)

    def dequantized(self) -> tuple[Tensor, Tensor]:
        def read(matrices: Matrices, first: int, step: int) -> Tensor:
            ids = torch.arange(matrices.bias.numel(), device=matrices.device)
            return matrices.read(ids.view_as(matrices.bias)[:, first::step])

        gate_up = [read(*self._place(part)) for part in self._parts]
        return torch.cat(gate_up, dim=1), read(self._down, 0, 1)

    def _place(self, part: str) -> tuple[Matrices, int, int]:
        """The matrices that have an input's rows, its first row, and the step between them."""
        index, apart = self._parts.index(part), self.spec.gate_is_apart
        return (self._inputs[index], 0, 1) if apart else (self._inputs[0], index, len(self._parts))

    def bind(self, x: Tensor, ids: Tensor, weights: Tensor, out: Tensor) -> Callable[[], None]:
        spec, device, tokens, top_k = self.spec, self._down.device, len(x), ids.shape[-1]
        rows("x", x, spec.dtype, tokens, spec.hidden, device=device)
        dense("ids", ids, torch.int32, tokens, top_k, device=device)
        dense("weights", weights, torch.float32, tokens, top_k, device=device)
        rows("out", out, spec.dtype, tokens, spec.hidden, device=device)
        grid = tokens, -(-spec.hidden // kernels.COMBINED_FEATURES.value)
        rest = ids, weights, out, out.stride(0), spec.hidden, spec.experts, top_k

        def call() -> None:
            if not ids.numel():
                out.zero_()
                return
            with launching_on(device):
                y = self._each_pair(x, ids)
                kernels.combine[grid](y, y.stride(0), *rest, enable_fp_fusion=True)

        return call

    def _each_pair(self, x: Tensor, ids: Tensor) -> Tensor:
        """fp32 [tokens * top_k, at least H]: the output of each chosen expert."""
        spec, pairs = self.spec, ids.numel()

        # Scratch is taken for the call and not at binding, so that all layers share it.
        @cache
        def grouped(tokens: int) -> tuple[Groups, int]:
            tiles = tile_count(pairs, spec.experts, tokens)
            if pairs <= FEW_PAIRS.value:
                return Groups(ids, None, None), tiles
            groups = Groups(ids, ids.new_empty(pairs), ids.new_empty(tiles, 3))
            group[(spec.experts,)](groups, pairs, tiles, tokens, enable_fp_fusion=True)
            return groups, tiles

        def project(
            kernel: Any, matrices: Matrices, x: Tensor, out: Tensor, *more: object
        ) -> Tensor:
            shape = shape_for(matrices.format, spec.dtype, pairs / spec.experts)
            groups, tiles = grouped(shape.tokens)
            sharing = pairs // len(x)  # the pairs that have one row
            if matrices.reordered:
                x, sharing = x.repeat_interleave(sharing, 0), 1
            inputs = matrices.inputs(x, ids.flatten())
            sizes = out.shape[1], pairs, spec.experts, matrices.features, sharing
            kernel[matrices.grid(tiles, shape)](
                inputs, matrices.weights, groups, out, *sizes, *more, shape, **shape.options()
            )
            return out

        def wide(features: int) -> Tensor:
            return x.new_empty((pairs, aligned(features)), dtype=torch.float32)

        *gate, up = self._inputs
        gates = project(kernels.project, gate[0], x, wide(spec.intermediate)) if gate else None
        activated = x.new_empty(pairs, aligned(spec.intermediate))
        project(kernels.gate_up, up, x, activated, self._activation, gates)
        return project(kernels.project, self._down, activated, wide(spec.hidden))
