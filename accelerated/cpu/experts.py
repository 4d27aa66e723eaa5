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
        formats = dict(zip(spec.parts, spec.formats, strict=True))
        self._shared = "gate" in formats and not spec.gate_is_apart
        #: Each part's matrices, its first feature there, and how many of each panel's it has.
        self._places: dict[str, tuple[Panels, int, int]] = {}
        for part in reversed(spec.parts):
            height, columns = spec.shape(part)
            run = WIDTH // 2 if self._shared and part != "down" else WIDTH
            if self._shared and part == "gate":
                self._places[part] = self._places["up"][0], 0, run
            else:
                features = round_up(height, run) * WIDTH // run
                panels = Panels(spec.experts, features, columns, spec.dtype, formats[part])
                self._places[part] = panels, WIDTH - run, run
        self._biases: dict[Panels, Tensor] = {}

    def load(self, expert: int, part: str, weight: Weight) -> None:
        panels, first, run = self._places[part]
        panels.write(expert, weight, first, run)

    def load_bias(self, gate_up: Tensor | None, down: Tensor | None) -> None:
        inputs = self.spec.activation.inputs
        given = (
            {} if gate_up is None else dict(zip(inputs, gate_up.chunk(len(inputs), 1), strict=True))
        )
        for part, bias in (given if down is None else given | {"down": down}).items():
            panels = self._places[part][0]
            zeros = torch.zeros(
                self.spec.experts, panels.features, dtype=torch.float32, device="cpu"
            )
            self._biases.setdefault(panels, zeros)[:, self._features(part)] = bias.float()

    def dequantized(self) -> tuple[Tensor, Tensor]:
        experts = range(self.spec.experts)
        *gate_up, down = (
            torch.stack([self._places[part][0].read(e, self._features(part)) for e in experts])
            for part in self.spec.parts
        )
        return torch.cat(gate_up, dim=1), down

    def bind(self, x: Tensor, ids: Tensor, weights: Tensor, out: Tensor) -> Call:
        spec, tokens, top_k = self.spec, len(x), ids.shape[-1]
        matrices: dict[str, object] = {"gate": None, "gate_bias": None}
        for part, (panels, _, _) in self._places.items():
            if part != "gate" or not self._shared:
                matrices |= {part: panels.args, f"{part}_bias": self._biases.get(panels)}
        return self.call(
            "ExpertsArgs",
            x=rows("x", x, spec.dtype, tokens, spec.hidden),
            ids=dense("ids", ids, torch.int32, tokens, top_k),
            weights=dense("weights", weights, torch.float32, tokens, top_k),
            out=rows("out", out, spec.dtype, tokens, spec.hidden),
            tokens=tokens,
            top_k=top_k,
            experts=spec.experts,
            hidden=spec.hidden,
            intermediate=spec.intermediate,
            dtype=spec.dtype,
            gated="gate" in spec.parts,
            **vars(SILU) | vars(spec.activation),
            **matrices,
        )

    def _features(self, part: str) -> Tensor:
        """The packed feature of each of its rows."""
        _, first, run = self._places[part]
        row = torch.arange(self.spec.shape(part)[0], device="cpu")
        return first + row // run * WIDTH + row % run
