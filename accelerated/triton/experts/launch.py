"""Launches Triton's MoE layer.

Every grid and scratch size follows from the tensors' shapes, so a bound call can be captured in a
graph once it has run. It cannot raise for a bad id either: a token that names an expert that does
not exist gets NaN.
"""

from collections.abc import Callable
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
        self._parts = spec.activation.inputs
        self._gate_up = Matrices(e, len(self._parts) * i, h, spec.dtype, spec.weights, device)
        self._down = Matrices(e, h, i, spec.dtype, spec.weights, device)
        numbers = list(map(float, vars(spec.activation).values()))
        self._activation = kernels.Activation(*numbers) if "gate" in self._parts else None

    def load(self, expert: int, part: str, weight: Weight) -> None:
        if part == "down":
            self._down.write(expert, weight)
        else:
            self._gate_up.write(expert, weight, self._parts.index(part), len(self._parts))

    def load_bias(self, gate_up: Tensor | None, down: Tensor | None) -> None:
        if gate_up is not None:
            self._gate_up.bias.copy_(torch.stack(gate_up.chunk(len(self._parts), 1), 2).flatten(1))
        if down is not None:
            self._down.bias.copy_(down)

    def dequantized(self) -> tuple[Tensor, Tensor]:
        gate_up, down = (
            torch.arange(each.bias.numel(), device=each.device).view_as(each.bias)
            for each in (self._gate_up, self._down)
        )
        gate_first = gate_up.unflatten(1, (-1, len(self._parts))).mT.flatten(1)
        return self._gate_up.read(gate_first), self._down.read(down)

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
        spec, pairs, gate_up, down = self.spec, ids.numel(), self._gate_up, self._down
        shape = shape_for(spec.weights, spec.dtype, pairs / spec.experts)
        tiles, options = tile_count(pairs, spec.experts, shape.tokens), shape.options()
        # Scratch is taken for the call and not at binding, so that all layers share it.
        groups = Groups(ids, None, None)
        if pairs > FEW_PAIRS.value:
            groups = Groups(ids, ids.new_empty(pairs), ids.new_empty(tiles, 3))
            group[(spec.experts,)](groups, pairs, tiles, shape.tokens, enable_fp_fusion=True)

        def project(kernel: Any, matrices: Matrices, x: Tensor, out: Tensor, *more: object) -> None:
            sizes = out.shape[1], pairs, spec.experts, matrices.features
            kernel[matrices.grid(tiles, shape)](
                matrices.inputs(x), matrices.weights, groups, out, *sizes, *more, shape, **options
            )

        activated = x.new_empty(pairs, aligned(spec.intermediate))
        project(kernels.gate_up, gate_up, x, activated, ids.shape[1], self._activation)
        y = x.new_empty((pairs, aligned(spec.hidden)), dtype=torch.float32)
        project(kernels.down, down, activated, y)
        return y
