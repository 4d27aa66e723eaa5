"""RMSNorm. A program takes `ROWS` rows, each one group of one token.

It may work in place, and the compiler may have several threads load one element. So a barrier
stands between a program's loads and its stores.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv

from ...reference.ops.rms_norm import RmsNormSpec
from ..tensors import dense, rows
from .bindable import WARP_ELEMENTS, Bindable, tile_for
from .interpreter_safe import load_fp32, narrow


class RmsNorm(Bindable):
    spec: RmsNormSpec

    def bind(
        self,
        x: Tensor,
        weight: Tensor,
        out: Tensor,
        residual: Tensor | None = None,
        scale: float = 1.0,
    ) -> Callable[[], None]:
        spec, device = self.spec, self._device
        shape = tokens, groups, width = len(x), x.shape[1], spec.width
        rows("x", x, spec.dtype, *shape, device=device)
        rows("out", out, spec.dtype, *shape, device=device)
        dense("weight", weight, torch.float32, width, device=device)
        if residual is not None:
            dense("residual", residual, torch.float32, *shape, device=device)
        height, columns, warps = tile_for(width, 4 * WARP_ELEMENTS)
        count, tensors = tokens * groups, (x, x.stride(0), weight, residual, out, out.stride(0))
        sizes = count, float(spec.eps), float(scale), groups, width, height, columns
        return self._launch(rms_norm, cdiv(count, height), *tensors, *sizes, warps=warps)


@triton.jit(do_not_specialize=("count",))
def rms_norm(
    x: tl.tensor,
    x_stride: tl.tensor,
    weight: tl.tensor,
    residual: tl.tensor | None,
    out: tl.tensor,
    out_stride: tl.tensor,
    count: tl.tensor,
    eps: tl.tensor,
    scale: tl.tensor,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    live = (row < count) & (columns < WIDTH)
    tokens, at = row // GROUPS, row % GROUPS * WIDTH + columns
    y = load_fp32(x + tokens * x_stride + at, live, 0.0)
    gains = load_fp32(weight + columns, columns < WIDTH, 0.0)
    if residual is not None:
        y = tl.where(live, load_fp32(residual + row * WIDTH + columns, live, 0.0) + y * scale, 0.0)
    # The plain root and quotient are approximate on a GPU.
    root = tl.sqrt_rn(tl.div_rn(tl.sum(y * y, 1), 1.0 * WIDTH) + eps)
    result = narrow(y * tl.div_rn(1.0, root)[:, None] * gains, out.dtype.element_ty)
    tl.debug_barrier()
    if residual is not None:
        tl.store(residual + row * WIDTH + columns, y, mask=live)
    tl.store(out + tokens * out_stride + at, result, mask=live)
