import torch
from torch import Tensor

from ...reference.formats.weight_formats import Weight
from ...reference.ops.head_linear import HeadLinearSpec
from ...reference.ops.linear import LinearSpec
from ..tensors import check_head_linear, check_linear
from .call import Call, Native
from .panels import Panels


class Linear(Native):
    spec: LinearSpec

    def __init__(self, spec: LinearSpec, device: torch.device, tier: str) -> None:
        super().__init__(spec, device, tier)
        self._weight = Panels(1, spec.out_features, spec.in_features, spec.dtype, spec.weights)
        self._bias: Tensor | None = None

    def load(self, weight: Weight, first: int = 0) -> None:
        self._weight.write(0, weight, first)

    def load_bias(self, bias: Tensor) -> None:
        self._bias = torch.zeros(self._weight.features, dtype=torch.float32, device="cpu")
        self._bias[: self.spec.out_features] = bias

    def rows(self, ids: Tensor) -> Tensor:
        return self._weight.read(0, ids)

    def bind(self, x: Tensor, out: Tensor, scale: float = 1.0) -> Call:
        check_linear(self.spec, x, out, self._weight.data.device)
        return _call(self, self._weight, x, out, self._bias, scale)


class HeadLinear(Native):
    spec: HeadLinearSpec
    entry = "linear"

    def __init__(self, spec: HeadLinearSpec, device: torch.device, tier: str) -> None:
        super().__init__(spec, device, tier)
        sizes = spec.heads, spec.out_features, spec.in_features
        self._weight = Panels(*sizes, spec.dtype, spec.weights)

    def load(self, head: int, weight: Weight) -> None:
        self._weight.write(head, weight, 0)

    def bind(self, x: Tensor, out: Tensor) -> Call:
        check_head_linear(self.spec, x, out, self._weight.data.device)
        return _call(self, self._weight, x, out, None, 1.0)


def _call(
    kernel: Native, weight: Panels, x: Tensor, out: Tensor, bias: Tensor | None, scale: float
) -> Call:
    return kernel.call(
        "LinearArgs",
        x=x,
        matrices=weight.args,
        bias=bias,
        out=out,
        tokens=len(x),
        heads=len(weight.data),
        out_features=out.shape[-1],
        dtype=x.dtype,
        out_dtype=out.dtype,
        scale=scale,
    )
