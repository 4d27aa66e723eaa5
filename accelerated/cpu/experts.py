from functools import partial

import torch
from torch import Tensor

from ...reference.formats.weight_formats import Weight
from ...reference.ops.activation import SILU
from ...reference.ops.experts import ExpertsSpec
from ..tensors import dense, rows
from .call import Call, Native
from .panels import WIDTH, Panels, round_up


class Experts(Native):
    spec: ExpertsSpec
    entry = "experts"

    def __init__(self, spec: ExpertsSpec, device: torch.device, tier: str) -> None:
        super().__init__(spec, device, tier)
        self._parts = spec.activation.inputs
        self._run = WIDTH // len(self._parts)  # a panel has this many features of each in turn
        padded = len(self._parts) * round_up(spec.intermediate, self._run)
        self._gate_up = Panels(spec.experts, padded, spec.hidden, spec.dtype, spec.weights)
        self._down = Panels(spec.experts, spec.hidden, spec.intermediate, spec.dtype, spec.weights)
        self._gate_up_bias: Tensor | None = None
        self._down_bias: Tensor | None = None

    def load(self, expert: int, part: str, weight: Weight) -> None:
        if part == "down":
            self._down.write(expert, weight, 0)
        else:
            self._gate_up.write(expert, weight, self._parts.index(part) * self._run, self._run)

    def load_bias(self, gate_up: Tensor | None, down: Tensor | None) -> None:
        zeros = partial(torch.zeros, self.spec.experts, dtype=torch.float32, device="cpu")
        if gate_up is not None:
            self._gate_up_bias = zeros(self._gate_up.features)
            self._gate_up_bias[:, self._gate_up_features()] = gate_up.float()
        if down is not None:
            self._down_bias = zeros(self._down.features)
            self._down_bias[:, : self.spec.hidden] = down

    def dequantized(self) -> tuple[Tensor, Tensor]:
        gate_up, down = self._gate_up_features(), torch.arange(self.spec.hidden, device="cpu")
        return (
            torch.stack([self._gate_up.read(e, gate_up) for e in range(self.spec.experts)]),
            torch.stack([self._down.read(e, down) for e in range(self.spec.experts)]),
        )

    def bind(self, x: Tensor, ids: Tensor, weights: Tensor, out: Tensor) -> Call:
        spec, tokens, top_k = self.spec, len(x), ids.shape[-1]
        return self.call(
            "ExpertsArgs",
            x=rows("x", x, spec.dtype, tokens, spec.hidden),
            ids=dense("ids", ids, torch.int32, tokens, top_k),
            weights=dense("weights", weights, torch.float32, tokens, top_k),
            gate_up=self._gate_up.data,
            down=self._down.data,
            gate_up_bias=self._gate_up_bias,
            down_bias=self._down_bias,
            out=rows("out", out, spec.dtype, tokens, spec.hidden),
            tokens=tokens,
            top_k=top_k,
            experts=spec.experts,
            hidden=spec.hidden,
            intermediate=spec.intermediate,
            gate_up_panel_bytes=self._gate_up.panel_bytes,
            down_panel_bytes=self._down.panel_bytes,
            dtype=spec.dtype,
            gated="gate" in self._parts,
            **vars(SILU) | vars(spec.activation),
            **self._down.fields,
        )

    def _gate_up_features(self) -> Tensor:
        """The packed feature of each gate row, then of each up row."""
        row = torch.arange(self.spec.intermediate, device="cpu")
        first = row // self._run * WIDTH + row % self._run
        return torch.cat([first + start for start in range(0, WIDTH, self._run)])
