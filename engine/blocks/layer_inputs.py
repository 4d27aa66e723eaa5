"""Gemma 4's per-layer embeddings: a token has a small input of its own for every layer."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from ...ops.op import Bound
from ...reference.ops.add import AddSpec
from ...reference.ops.gate import GateSpec
from .block import Block, Own, Scratch, Step
from .param import Origin, Param, matrix
from .parts import Lookup, Norm, Part, Projection, Weightless


@dataclass(frozen=True, kw_only=True)
class _WithLayerInputs(Block):
    norm: None = None
    raw: bool = True
    layers: int
    #: Of one layer's input.
    width: int

    def scratch(self, dtype: torch.dtype) -> dict[str, Scratch]:
        return {"layer_inputs": Scratch((self.layers, self.width), dtype)}


@dataclass(frozen=True, kw_only=True)
class LayerInputs(_WithLayerInputs):
    """Makes them all, from a table and from the embedding. It adds nothing to the stream."""

    scale: float = 0
    table_name: str
    table_rows: int
    table_scale: float
    projection_name: str
    projection_norm: Norm

    def parts(self, dtype: torch.dtype) -> dict[str, Part]:
        shape = self.table_rows, self.layers * self.width
        return {
            "table": Lookup([Param(shape, (Origin(self.table_name, shape, "Embedding"),), "int8")]),
            "project": Projection([matrix(self.projection_name, shape[1], self.hidden)]),
            "projection_norm": self.projection_norm,
            "mix": Weightless(AddSpec(shape[1], dtype)),
        }

    def scratch(self, dtype: torch.dtype) -> dict[str, Scratch]:
        return super().scratch(dtype) | {"looked_up": Scratch((self.layers * self.width,), dtype)}

    def bind(self, own: Own, s: Step) -> Iterator[Bound]:
        inputs, rows = own.layer_inputs, own.table.kernels[0].rows
        yield lambda: own.looked_up.copy_(rows(s.token_ids))
        yield from own.project.bind(s.normed, inputs.flatten(1), self.hidden**-0.5)
        yield own.projection_norm.bind(inputs, inputs)
        yield own.mix.bind(own.looked_up, inputs.flatten(1), None, self.table_scale, 2**-0.5)


@dataclass(frozen=True, kw_only=True)
class GatedLayerInput(_WithLayerInputs):
    """Gates its layer's input by the stream, and projects that back."""

    layer: int
    gate_name: str
    out_name: str

    def parts(self, dtype: torch.dtype) -> dict[str, Part]:
        return {
            "project": Projection([matrix(self.gate_name, self.width, self.hidden)]),
            "gate": Weightless(GateSpec(self.width, dtype, gelu=True)),
            "out": Projection([matrix(self.out_name, self.hidden, self.width)]),
        }

    def scratch(self, dtype: torch.dtype) -> dict[str, Scratch]:
        return super().scratch(dtype) | {"gates": Scratch((self.width,), dtype)}

    def bind(self, own: Own, s: Step) -> Iterator[Bound]:
        x = own.layer_inputs[:, self.layer]
        yield from own.project.bind(s.normed, own.gates)
        yield own.gate.bind(x, own.gates)
        yield from own.out.bind(x, s.output)
