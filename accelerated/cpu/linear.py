import torch
from torch import Tensor

from ...reference.formats.weight_formats import Weight
from ...reference.ops.linear import LinearSpec
from ..tensors import check_linear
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
        spec = self.spec
        check_linear(spec, x, out, self._weight.data.device)
        return self.call(
            "LinearArgs",
            x=x,
            panels=self._weight.data,
            bias=self._bias,
            out=out,
            tokens=len(x),
            in_features=spec.in_features,
            out_features=spec.out_features,
            panel_bytes=self._weight.panel_bytes,
            dtype=spec.dtype,
            out_dtype=out.dtype,
            scale=scale,
            **self._weight.fields,
        )
