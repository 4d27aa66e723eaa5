import torch
from torch import Tensor

from ..reference.experts import ExpertsSpec
from ..reference.precision import widen
from ..registry import UnsupportedError
from . import checks
from .catalog import select
from .interfaces import ExpertsKernel


class Experts:
    """A fused mixture-of-experts layer, with its weights copied and packed once.

    gate_up is [E, 2I, H], gate rows first, and down is [E, H, I]; their biases are [E, 2I] and
    [E, H]. `dtype` is that of the activations, and by default the weights'. `backend` runs or
    raises; afterwards the attribute `backend` names the one that was chosen.
    """

    def __init__(
        self,
        gate_up: Tensor,
        down: Tensor,
        *,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        activation: str = "silu",
        quantization: str | None = None,
        dtype: torch.dtype | None = None,
        backend: str = "auto",
    ) -> None:
        checks.no_quantization(quantization)
        if activation != "silu":
            raise UnsupportedError(f"activation {activation!r} is not implemented; use 'silu'")
        down = checks.floats("down", down, ("E", "H", "I"))
        e, h, i = (checks.positive_int("each size of down", size) for size in down.shape)
        self._device = device = down.device
        gate_up = checks.floats("gate_up", gate_up, (e, 2 * i, h), device, down.dtype)
        if gate_up_bias is not None:
            gate_up_bias = checks.floats("gate_up_bias", gate_up_bias, (e, 2 * i), device)
        if down_bias is not None:
            down_bias = checks.floats("down_bias", down_bias, (e, h), device)
        spec = ExpertsSpec(e, h, i, checks.float_dtype(down.dtype if dtype is None else dtype))
        chosen = select(spec, device, backend).require()
        self.backend = chosen.backend
        self._kernel: ExpertsKernel = chosen.factory(spec, device)
        for part, weights in (("gate", gate_up[:, :i]), ("up", gate_up[:, i:]), ("down", down)):
            for expert, weight in enumerate(weights):
                self._kernel.load(expert, part, checks.converted(part, weight, spec.dtype))
        self._kernel.load_bias(gate_up_bias, down_bias)

    def __call__(self, hidden: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        """hidden is [tokens, H]; ids and weights are [tokens, top_k]. An id of -1 adds nothing."""
        spec, device = self._kernel.spec, self._device
        hidden = checks.floats("hidden", hidden, ("tokens", spec.hidden), device, spec.dtype)
        shape = len(hidden), "top_k"
        ids = checks.indices("topk_ids", topk_ids, shape, device, -1, spec.experts - 1)
        weights = checks.floats("topk_weights", topk_weights, ids.shape, device)
        weights = widen(weights) if spec.dtype == torch.float64 else weights.float()
        out = hidden.new_empty(hidden.shape)
        self._kernel.bind(checks.with_dense_rows(hidden), ids.int(), weights.contiguous(), out)()
        return out

    def dequantized(self) -> tuple[Tensor, Tensor]:
        """Copies of (gate_up, down), as the kernel sees them."""
        return self._kernel.dequantized()
