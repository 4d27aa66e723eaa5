from typing import cast

import torch
from torch import Tensor

from ...reference.formats.weight_formats import QuantizedWeight, Weight
from ...reference.ops.activation import ACTIVATIONS, ClampedSwiGLU
from ...reference.ops.experts import ExpertsSpec
from ...reference.precision import widen
from ...registry import UnsupportedError
from .. import checks
from ..definitions import DEFINITIONS, ExpertsKernel
from ..weights import activation_dtype, format_for, kernel_and_converter
from .tracing import OPS, Traceable, custom_op, owner, traced


class Experts(Traceable):
    """A fused mixture-of-experts layer, with its weights copied and packed once.

    gate_up is [E, 2I, H], gate rows first, and down is [E, H, I]; their biases are [E, 2I] and
    [E, H]. `quantization` converts tensors; a `quantized_weight` is kept as it is. `dtype` is that
    of the activations: by default the tensors', or bf16. `backend` runs or raises; afterwards the
    attribute `backend` names the one that was chosen.
    """

    def __init__(
        self,
        gate_up: Weight,
        down: Weight,
        *,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        activation: str | ClampedSwiGLU = "silu",
        quantization: str | None = None,
        dtype: torch.dtype | None = None,
        backend: str = "auto",
    ) -> None:
        down = checks.weight("down", down, ("E", "H", "I"))
        e, h, i = (checks.positive_int("each size of down", size) for size in down.shape)
        self._device = device = down.device
        gate_up = checks.weight("gate_up", gate_up, (e, 2 * i, h), device)
        gate_up, down = _alike(gate_up, down)
        if gate_up_bias is not None:
            gate_up_bias = checks.floats("gate_up_bias", gate_up_bias, (e, 2 * i), device)
        if down_bias is not None:
            down_bias = checks.floats("down_bias", down_bias, (e, h), device)
        last, first = (
            format_for("down", down, quantization),
            format_for("gate_up", gate_up, quantization),
        )
        spec = ExpertsSpec(e, h, i, activation_dtype(down, dtype), None, _activation(activation))
        spec = spec.in_formats([first, first, last])
        chosen, convert = kernel_and_converter(spec, down, backend)
        self.backend = chosen.backend
        self._kernel: ExpertsKernel = chosen.factory(spec, device)
        for part, weights in (("gate", gate_up[:, :i]), ("up", gate_up[:, i:]), ("down", down)):
            for expert in range(e):
                self._kernel.load(expert, part, convert(part, weights[expert]))
        self._kernel.load_bias(gate_up_bias, down_bias)

    def __call__(self, hidden: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        """hidden is [tokens, H]; ids and weights are [tokens, top_k]. An id of -1 adds nothing.

        Any other id that names no expert raises. A CUDA graph cannot, and gives that token NaN.
        """
        if torch.compiler.is_compiling():
            return cast(Tensor, OPS.experts(self._handle, *traced(hidden, topk_ids, topk_weights)))
        spec, device = self._kernel.spec, self._device
        hidden = DEFINITIONS["experts"].operands["x"].checked("hidden", hidden, spec, device, {})
        shape = len(hidden), "top_k"
        if _capturing(device):
            ids = checks.integers("topk_ids", topk_ids, shape, device).clamp(-2, spec.experts)
        else:
            ids = checks.indices("topk_ids", topk_ids, shape, device, -1, spec.experts - 1)
        weights = checks.floats("topk_weights", topk_weights, ids.shape, device)
        weights = widen(weights) if spec.dtype == torch.float64 else weights.float()
        out = hidden.new_empty(hidden.shape)
        self._kernel.bind(hidden, ids.int(), weights.contiguous(), out)()
        return out

    def dequantized(self) -> tuple[Tensor, Tensor]:
        """Copies of (gate_up, down), as the kernel sees them: in fp32, if they are quantized."""
        return self._kernel.dequantized()


@custom_op(
    "experts(Tensor layer, Tensor hidden, Tensor topk_ids, Tensor topk_weights) -> Tensor",
    lambda layer, hidden, *_: hidden.new_empty(hidden.shape),
)
def _experts(layer: Tensor, *arguments: Tensor) -> object:
    return owner(layer)(*arguments)


def _capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _activation(given: object) -> ClampedSwiGLU:
    if isinstance(given, ClampedSwiGLU):
        return given
    if isinstance(given, str) and given in ACTIVATIONS:
        return ACTIVATIONS[given]
    names = ", ".join(map(repr, ACTIVATIONS))
    raise UnsupportedError(
        f"activation {given!r} is not implemented; use {names} or a ClampedSwiGLU"
    )


def _alike(gate_up: Weight, down: Weight) -> tuple[Weight, Weight]:
    """Tensors of one dtype, or quantized weights: in one format if they differ only in name."""
    if isinstance(gate_up, QuantizedWeight) and isinstance(down, QuantizedWeight):
        for group in (gate_up.format.group, down.format.group, 0):
            if (first := gate_up.regrouped(group)).format == (
                second := down.regrouped(group)
            ).format:
                return first, second
        return gate_up, down
    mine, wanted = (w.dtype if isinstance(w, Tensor) else w.format for w in (gate_up, down))
    if mine != wanted:
        raise ValueError(f"gate_up must be {wanted}, as down is, not {mine}")
    return gate_up, down
