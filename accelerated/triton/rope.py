"""RoPE, in place. A program takes `ROWS` rows, each one head of one token.

The compiler may have several threads load one element, so a barrier stands between a program's
loads and its stores.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv

from ...reference.ops.rope import RopeSpec
from ..tensors import dense, rows
from .bindable import WARP_ELEMENTS, Bindable, tile_for
from .interpreter_safe import load_fp32, nan_unless, narrow


class Rope(Bindable):
    spec: RopeSpec

    def bind(
        self, x: Tensor, positions: Tensor, table: Tensor, affine: Tensor | None = None
    ) -> Callable[[], None]:
        spec, device, (tokens, heads) = self.spec, self._device, x.shape[:2]
        rows("x", x, spec.dtype, tokens, heads, spec.head_dim, device=device)
        dense("positions", positions, torch.int32, tokens, device=device)
        dense("table", table, torch.float32, len(table), spec.head_dim, device=device)
        if affine is not None:
            dense("affine", affine, torch.float32, 2, heads, spec.head_dim, device=device)
        height, columns, warps = tile_for(spec.head_dim // 2, 2 * WARP_ELEMENTS)
        count, tensors = tokens * heads, (x, x.stride(0), positions, table, affine)
        sizes = count, len(table), heads, spec.head_dim // 2, height, columns
        return self._launch(rope, cdiv(count, height), *tensors, *sizes, warps=warps)


@triton.jit(do_not_specialize=("count", "table_rows"))
def rope(
    x: tl.tensor,
    x_stride: tl.tensor,
    positions: tl.tensor,
    table: tl.tensor,
    affine: tl.tensor | None,
    count: tl.tensor,
    table_rows: tl.tensor,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A position outside the table is not followed, and gives NaN to its token."""
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    live = (row < count) & (columns < HALF)
    tokens, at = row // HEADS, row % HEADS * (2 * HALF) + columns
    position = tl.load(positions + tokens, mask=row < count, other=0)
    listed = (position >= 0) & (position < table_rows)
    angles = table + position.to(tl.int64) * (2 * HALF) + columns
    cos = load_fp32(angles, live & listed, 0.0) + nan_unless(listed)
    sin = load_fp32(angles + HALF, live & listed, 0.0)
    own = x + tokens * x_stride + at
    low, high = load_fp32(own, live, 0.0), load_fp32(own + HALF, live, 0.0)
    low, high = low * cos - high * sin, high * cos + low * sin
    if affine is not None:
        low = _shifted_and_scaled(low, affine + at, live, HEADS * 2 * HALF)
        high = _shifted_and_scaled(high, affine + at + HALF, live, HEADS * 2 * HALF)
    tl.debug_barrier()
    tl.store(own, narrow(low, x.dtype.element_ty), mask=live)
    tl.store(own + HALF, narrow(high, x.dtype.element_ty), mask=live)


@triton.jit
def _shifted_and_scaled(
    y: tl.tensor, shifts: tl.tensor, live: tl.tensor, GAINS_AT: tl.constexpr
) -> tl.tensor:
    return (y - load_fp32(shifts, live, 0.0)) * load_fp32(shifts + GAINS_AT, live, 0.0)
