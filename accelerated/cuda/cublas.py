"""Unquantized linear layers on cuBLAS, through torch. A bound call can be captured in a graph."""

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ...reference.formats.weight_formats import Weight
from ...reference.ops.linear import LinearSpec
from ..tensors import check_linear, check_weight

#: Torch's settings under which a sum is narrower than fp32: the value that allows it, and another.
_SHORTCUTS: dict[torch.dtype, dict[str, tuple[object, object]]] = {
    torch.bfloat16: {"allow_bf16_reduced_precision_reduction": (True, False)},
    torch.float16: {
        "allow_fp16_reduced_precision_reduction": (True, False),
        "allow_fp16_accumulation": (True, False),
    },
    torch.float32: {"fp32_precision": ("tf32", "ieee")},
}
DTYPES = tuple(_SHORTCUTS)


class Linear:
    def __init__(self, spec: LinearSpec, device: torch.device) -> None:
        self.spec = spec
        shape = spec.out_features, spec.in_features
        self._weight = torch.zeros(shape, dtype=spec.dtype, device=device)
        self._bias: Tensor | None = None

    def load(self, weight: Weight, first: int = 0) -> None:
        spec = self.spec
        room = spec.out_features - first if first >= 0 else 0
        check_weight(weight, None, spec.dtype, spec.in_features, room)
        assert isinstance(weight, Tensor)
        self._weight[first : first + len(weight)].copy_(weight)

    def load_bias(self, bias: Tensor) -> None:
        self._bias = self._weight.new_empty(len(self._weight), dtype=torch.float32).copy_(bias)

    def rows(self, ids: Tensor) -> Tensor:
        return torch.nn.functional.embedding(ids.to(self._weight.device), self._weight)

    def bind(self, x: Tensor, out: Tensor, scale: float = 1.0) -> Callable[[], None]:
        check_linear(self.spec, x, out, self._weight.device)
        # cuBLAS would take the bias only in the weight's dtype, and so round it.
        offset = None if self._bias is None else self._bias * scale

        def call() -> None:
            if offset is None and scale == 1:
                self._multiply(x, out)
                return
            wide = out.dtype == torch.float32
            sums = out if wide else out.new_empty(out.shape, dtype=torch.float32)
            self._multiply(x, sums)
            if offset is None:
                torch.mul(sums, scale, out=out)
            else:
                torch.add(offset, sums, alpha=scale, out=out)

        return call

    def _multiply(self, x: Tensor, out: Tensor) -> None:
        if not len(x):
            return
        with _summing_in_fp32(x.dtype):
            if out.dtype == x.dtype:
                torch.mm(x, self._weight.T, out=out)
            else:
                torch.mm(x, self._weight.T, out_dtype=out.dtype, out=out)


@contextlib.contextmanager
def _summing_in_fp32(dtype: torch.dtype) -> Iterator[None]:
    """By default, torch lets cuBLAS add the parts of a split sum in bf16 or fp16."""
    settings = torch.backends.cuda.matmul
    with contextlib.ExitStack() as stack:
        for name, (narrow, wide) in _SHORTCUTS[dtype].items():
            if getattr(settings, name) == narrow:
                setattr(settings, name, wide)
                stack.callback(setattr, settings, name, narrow)
        yield
