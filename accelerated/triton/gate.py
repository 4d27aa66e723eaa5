"""The sigmoid gate, in place. A program takes one span of one token.

The compiler may have several threads load one element, so a barrier stands before the store.
"""

from collections.abc import Callable

import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv

from ...reference.ops.gate import GateSpec
from ..tensors import rows
from .bindable import Bindable
from .interpreter_safe import load_fp32, narrow

_SPAN, _WARPS = 1024, 4


class Gate(Bindable):
    spec: GateSpec

    def bind(self, x: Tensor, gate: Tensor) -> Callable[[], None]:
        spec, tokens = self.spec, len(x)
        for name, tensor in (("x", x), ("gate", gate)):
            rows(name, tensor, spec.dtype, tokens, spec.width, device=self._device)
        programs, tensors = tokens * cdiv(spec.width, _SPAN), (x, x.stride(0), gate, gate.stride(0))
        return self._launch(gated, programs, *tensors, spec.width, _SPAN, warps=_WARPS)


@triton.jit
def gated(
    x: tl.tensor,
    x_stride: tl.tensor,
    gate: tl.tensor,
    gate_stride: tl.tensor,
    WIDTH: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    program, spans = tl.program_id(0).to(tl.int64), (WIDTH + SPAN - 1) // SPAN
    token, columns = program // spans, program % spans * SPAN + tl.arange(0, SPAN)
    own, live = x + token * x_stride + columns, columns < WIDTH
    z = load_fp32(gate + token * gate_stride + columns, live, 0.0)
    small = tl.exp(-tl.abs(z))
    y = load_fp32(own, live, 0.0) * (tl.where(z < 0, small, 1.0) / (1.0 + small))
    tl.debug_barrier()
    tl.store(own, narrow(y, x.dtype.element_ty), mask=live)
