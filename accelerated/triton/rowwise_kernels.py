"""RMSNorm and RoPE. A program takes `ROWS` rows, each one group or head of one token.

Both may work in place, and the compiler may have several threads load one element. So a barrier
stands between a program's loads and its stores.
"""

import triton
import triton.language as tl

from .attention_softmax import nan_unless
from .interpreter_safe import load_fp32, narrow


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
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    live = (rows < count) & (columns < WIDTH)
    tokens, at = rows // GROUPS, rows % GROUPS * WIDTH + columns
    y = load_fp32(x + tokens * x_stride + at, live, 0.0)
    gains = load_fp32(weight + columns, columns < WIDTH, 0.0)
    if residual is not None:
        y = tl.where(live, load_fp32(residual + rows * WIDTH + columns, live, 0.0) + y * scale, 0.0)
    # The plain root and quotient are approximate on a GPU.
    root = tl.sqrt_rn(tl.div_rn(tl.sum(y * y, 1), 1.0 * WIDTH) + eps)
    result = narrow(y * tl.div_rn(1.0, root)[:, None] * gains, out.dtype.element_ty)
    tl.debug_barrier()
    if residual is not None:
        tl.store(residual + rows * WIDTH + columns, y, mask=live)
    tl.store(out + tokens * out_stride + at, result, mask=live)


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
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    live = (rows < count) & (columns < HALF)
    tokens, at = rows // HEADS, rows % HEADS * (2 * HALF) + columns
    position = tl.load(positions + tokens, mask=rows < count, other=0)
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
