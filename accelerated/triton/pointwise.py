"""The ops that change each element on its own, in place. A program takes one span of one row.

The compiler may have several threads load one element, so a barrier stands before the store.
"""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv

from ...reference.ops.activation import GELU
from ...reference.ops.add import AddSpec
from ...reference.ops.gate import GateSpec
from ...reference.ops.reweight import ReweightSpec
from ...reference.ops.softcap import SoftcapSpec
from ..tensors import check_add, check_reweight, rows
from .bindable import Bindable
from .interpreter_safe import load_fp32, nan_unless, narrow

_SPAN, _WARPS = tl.constexpr(1024), 4
_GELU_SLOPE, _GELU_CUBIC = tl.constexpr(GELU.alpha), tl.constexpr(GELU.cubic)


class _Pointwise(Bindable):
    def _over(self, kernel: Any, tensors: list[Tensor | None], *rest: object) -> Callable[[], None]:
        """The kernel takes each tensor with its stride, the rest, and the width."""
        assert tensors[0] is not None
        count, width = tensors[0].shape
        strided = (one for t in tensors for one in (t, 0 if t is None else t.stride(0)))
        programs = count * cdiv(width, _SPAN.value)
        return self._launch(kernel, programs, *strided, *rest, width, warps=_WARPS)


class Gate(_Pointwise):
    spec: GateSpec

    def bind(self, x: Tensor, gates: Tensor) -> Callable[[], None]:
        for name, tensor in (("x", x), ("gate", gates)):
            rows(name, tensor, self.spec.dtype, len(x), self.spec.width, device=self._device)
        return self._over(gate, [x, gates], self.spec.gelu)


class Add(_Pointwise):
    spec: AddSpec

    def bind(
        self,
        x: Tensor,
        total: Tensor,
        out: Tensor | None = None,
        scale: float = 1.0,
        gain: float = 1.0,
    ) -> Callable[[], None]:
        check_add(self.spec, x, total, out, self._device)
        return self._over(add, [x, total, out], float(scale), float(gain))


class Softcap(_Pointwise):
    spec: SoftcapSpec

    def bind(self, x: Tensor, cap: float) -> Callable[[], None]:
        rows("x", x, torch.float32, len(x), self.spec.width, device=self._device)
        return self._over(softcap, [x], float(cap))


class Reweight(_Pointwise):
    """A launch cannot raise, so an expert that does not exist gets a weight of NaN."""

    spec: ReweightSpec

    def bind(self, ids: Tensor, weights: Tensor, gains: Tensor) -> Callable[[], None]:
        check_reweight(self.spec.experts, ids, weights, gains, self._device)
        return self._over(reweight, [ids, weights], gains, self.spec.experts)


@triton.jit
def _span(WIDTH: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's row, its columns, and which of those exist."""
    program, spans = tl.program_id(0).to(tl.int64), (WIDTH + _SPAN - 1) // _SPAN
    columns = program % spans * _SPAN + tl.arange(0, _SPAN)
    return program // spans, columns, columns < WIDTH


@triton.jit
def gate(
    x: tl.tensor,
    x_stride: tl.tensor,
    gates: tl.tensor,
    gate_stride: tl.tensor,
    GELU: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    token, columns, live = _span(WIDTH)
    own = x + token * x_stride + columns
    y, z = load_fp32(own, live, 0.0), load_fp32(gates + token * gate_stride + columns, live, 0.0)
    factor = z
    if GELU:
        z = _GELU_SLOPE * z * (1.0 + _GELU_CUBIC * z * z)
    small = tl.exp(-tl.abs(z))
    sigmoid = tl.where(z < 0, small, 1.0) / (1.0 + small)
    y *= factor * sigmoid if GELU else sigmoid
    tl.debug_barrier()
    tl.store(own, narrow(y, x.dtype.element_ty), mask=live)


@triton.jit
def add(
    x: tl.tensor,
    x_stride: tl.tensor,
    total: tl.tensor,
    total_stride: tl.tensor,
    out: tl.tensor | None,
    out_stride: tl.tensor,
    scale: tl.tensor,
    gain: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    token, columns, live = _span(WIDTH)
    own, term = total + token * total_stride + columns, x + token * x_stride + columns
    y = (load_fp32(own, live, 0.0) + scale * load_fp32(term, live, 0.0)) * gain
    tl.debug_barrier()
    tl.store(own, narrow(y, total.dtype.element_ty), mask=live)
    if out is not None:
        tl.store(out + token * out_stride + columns, narrow(y, out.dtype.element_ty), mask=live)


@triton.jit
def softcap(x: tl.tensor, x_stride: tl.tensor, cap: tl.tensor, WIDTH: tl.constexpr) -> None:
    row, columns, live = _span(WIDTH)
    own = x + row * x_stride + columns
    z = tl.load(own, mask=live, other=0.0)
    small = tl.exp(-2.0 * tl.abs(z) / cap)
    size = (1.0 - small) / (1.0 + small) * cap
    tl.debug_barrier()
    tl.store(own, tl.where(z < 0, -size, size), mask=live)


@triton.jit
def reweight(
    ids: tl.tensor,
    ids_stride: tl.tensor,
    weights: tl.tensor,
    weights_stride: tl.tensor,
    gains: tl.tensor,
    experts: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    token, columns, live = _span(WIDTH)
    own = weights + token * weights_stride + columns
    expert = tl.load(ids + token * ids_stride + columns, mask=live, other=-1)
    exists = (expert >= 0) & (expert < experts)
    gain = tl.load(gains + expert, mask=exists, other=0.0) + nan_unless(exists)
    y = tl.load(own, mask=live) * gain
    tl.debug_barrier()
    tl.store(own, y, mask=live & (expert != -1))
