from typing import cast

import torch
from torch import Tensor

from ...reference.formats.weight_formats import Weight
from ...reference.ops.linear import LinearSpec
from .. import checks
from ..definitions import LinearKernel
from ..weights import activation_dtype, format_for, kernel_and_converter
from .tracing import OPS, Traceable, custom_op, owner, traced


class Linear(Traceable):
    """x Wᵀ + bias, with the weight [out_features, in_features] copied and packed once.

    `quantization` converts a tensor; a `quantized_weight` is kept as it is. `dtype` is that of the
    activations: by default the tensor's, or bf16. `backend` runs or raises; afterwards the
    attribute `backend` names the one that was chosen.
    """

    def __init__(
        self,
        weight: Weight,
        bias: Tensor | None = None,
        *,
        quantization: str | None = None,
        dtype: torch.dtype | None = None,
        backend: str = "auto",
    ) -> None:
        weight = checks.weight("weight", weight, ("out_features", "in_features"))
        out_features = checks.positive_int("out_features", weight.shape[0])
        in_features = checks.positive_int("in_features", weight.shape[1])
        self._device = weight.device
        if bias is not None:
            bias = checks.floats("bias", bias, (out_features,), self._device)
        format = format_for("weight", weight, quantization)
        spec = LinearSpec(in_features, out_features, activation_dtype(weight, dtype), format)
        chosen, convert = kernel_and_converter(spec, weight, backend)
        self.backend = chosen.backend
        self._kernel: LinearKernel = chosen.factory(spec, self._device)
        self._kernel.load(convert("weight", weight))
        if bias is not None:
            self._kernel.load_bias(bias)

    def __call__(self, x: Tensor) -> Tensor:
        """[..., in_features] to [..., out_features]."""
        spec = self._kernel.spec
        if torch.compiler.is_compiling():
            return cast(Tensor, OPS.linear(self._handle, *traced(x), spec.out_features))
        x = checks.floats("x", x, None, self._device, spec.dtype)
        if x.shape[-1:] != (spec.in_features,):
            raise ValueError(f"x must have shape [..., {spec.in_features}], not {list(x.shape)}")
        rows = checks.with_dense_rows(x.reshape(-1, spec.in_features))
        out = x.new_empty(len(rows), spec.out_features)
        self._kernel.bind(rows, out)()
        return out.view(*x.shape[:-1], spec.out_features)

    def dequantized(self) -> Tensor:
        """A copy of the weight, as the kernel sees it: in fp32, if it is quantized."""
        return self._kernel.rows(torch.arange(self._kernel.spec.out_features, device=self._device))


@custom_op(
    "linear(Tensor layer, Tensor x, int out_features) -> Tensor",
    lambda layer, x, out_features: x.new_empty(*x.shape[:-1], out_features),
)
def _linear(layer: Tensor, x: Tensor, out_features: int) -> object:
    return owner(layer)(x)
