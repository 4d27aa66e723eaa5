from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Annotated

import torch
from torch import Tensor

from ...reference.formats.weight_formats import Weight, empty_weight, values_of
from ...reference.ops.experts import ExpertsSpec, experts
from ..op import Arguments, Bound, Implementation, Op, Reads, Writes
from ..small_cases import (
    BATCHES,
    depth,
    random,
    weight,
)

__all__ = ["ExpertsKernel", "ExpertsSpec"]


class ExpertsKernel(Implementation):
    spec: ExpertsSpec

    def __init__(self, spec: ExpertsSpec, device: torch.device) -> None:
        super().__init__(spec, device)
        self._weights = {
            part: empty_weight(format, spec.dtype, (spec.experts, *spec.shape(part)), device)
            for part, format in zip(spec.parts, spec.formats, strict=True)
        }
        self._biases: list[Tensor | None] = [None, None]

    def load(self, expert: int, part: str, weight: Weight) -> None:
        """Takes one expert's "gate" or "up" [intermediate, hidden], or its "down", transposed."""
        self._weights[part][expert] = weight

    def load_bias(self, gate_up: Tensor | None, down: Tensor | None) -> None:
        """They are [experts, 2 * intermediate], the gate's first, and [experts, hidden]."""
        self._biases = [None if bias is None else bias.clone() for bias in (gate_up, down)]

    def dequantized(self) -> tuple[Tensor, Tensor]:
        """Copies of (gate_up, down), in fp32 if they are quantized."""
        *gate_up, down = map(values_of, self._weights.values())
        return torch.cat(gate_up, dim=1), down.clone()

    def bind(
        self,
        x: Annotated[Tensor, Reads("tokens hidden", strided=True)],
        ids: Annotated[Tensor, Reads("tokens top_k", torch.int32)],
        weights: Annotated[Tensor, Reads("tokens top_k", torch.float32)],
        out: Annotated[Tensor, Writes("tokens hidden", strided=True)],
    ) -> Bound:
        def call() -> None:
            (*gate_up, down), (gate_up_bias, down_bias) = self._weights.values(), self._biases
            layer = gate_up, down, gate_up_bias, down_bias, self.spec.activation
            out.copy_(experts(x, ids, weights, *layer))

        return call

    def _loaded(self) -> Mapping[str, Weight]:
        e, h, i = self._weights["down"].shape
        i *= len(self.spec.activation.inputs)
        gate_up_bias, down_bias = self._biases
        return {
            **self._weights,
            "gate_up_bias": torch.zeros(e, i) if gate_up_bias is None else gate_up_bias,
            "down_bias": torch.zeros(e, h) if down_bias is None else down_bias,
        }


class ExpertsOp(Op):
    reference = ExpertsKernel

    def stand_ins(self, spec: ExpertsSpec) -> list[ExpertsSpec]:
        return [replace(spec, experts=3, hidden=depth(spec), intermediate=35)]

    def small_case(
        self, kernel: ExpertsKernel, spec: ExpertsSpec, device: torch.device
    ) -> Iterator[Arguments]:
        for expert in range(spec.experts):
            for seed, (part, format) in enumerate(zip(spec.parts, spec.formats, strict=True)):
                drawn = weight(format, spec.dtype, device, 3 * expert + seed, *spec.shape(part))
                kernel.load(expert, part, drawn)
        widths = len(spec.activation.inputs) * spec.intermediate, spec.hidden
        kernel.load_bias(*(4 * random(torch.float32, device, spec.experts, n) for n in widths))
        for rows in BATCHES:
            ids = torch.arange(2 * rows, dtype=torch.int32, device=device).view(-1, 2)
            yield {
                "x": random(spec.dtype, device, rows, spec.hidden),
                "ids": ids % (min(spec.experts, 3) + 1) - 1,
                "weights": random(torch.float32, device, rows, 2),
            }
