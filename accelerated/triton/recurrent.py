"""What the kernels share that hold a head's state in registers.

A state is HEIGHT x WIDTH, and is padded with zeros to ROWS x COLUMNS. `states` is a pointer and
the stride of its slots.
"""

import triton
import triton.language as tl

from .interpreter_safe import nan_unless

#: Of a state: 64 for each thread.
_WARP_ELEMENTS = 2048
_SOFTPLUS_TERMS = tl.constexpr(8)


def warps_for(elements: int) -> int:
    return max(1, elements // _WARP_ELEMENTS)


@triton.jit
def at(matrix: tl.tuple, row: tl.tensor, columns: tl.tensor) -> tl.tensor:
    return matrix[0] + row * matrix[1] + columns


@triton.jit
def load_state(
    states: tl.tuple,
    slot: tl.tensor,
    slots: tl.tensor,
    head: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Zeros for slot -1, and NaN for any other that does not exist."""
    pointers, stored = _matrix(states, slot, slots, head, HEIGHT, WIDTH, ROWS, COLUMNS)
    return tl.load(pointers, mask=stored, other=0.0) + nan_unless((slot >= -1) & (slot < slots))


@triton.jit
def save_state(
    state: tl.tensor,
    states: tl.tuple,
    slot: tl.tensor,
    slots: tl.tensor,
    head: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    if slot >= 0:
        # Another thread may have the same element to load, or to store for an earlier token.
        tl.debug_barrier()
        pointers, live = _matrix(states, slot, slots, head, HEIGHT, WIDTH, ROWS, COLUMNS)
        tl.store(pointers, state, mask=live)


@triton.jit
def _matrix(
    states: tl.tuple,
    slot: tl.tensor,
    slots: tl.tensor,
    head: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The pointers to a head's state, and a mask that is empty unless the slot exists."""
    rows, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    height = tl.where((slot >= 0) & (slot < slots), HEIGHT, 0)
    first = at(states, slot, head * (HEIGHT * WIDTH))
    return first + (rows * WIDTH + columns), (rows < height) & (columns < WIDTH)


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    """log(1 + e) would lose a small e. It is 2 atanh(s), with s = e / (2 + e) at most a third."""
    e = tl.exp(-tl.abs(x))
    s = e / (2 + e)
    series = s - s
    for term in tl.static_range(_SOFTPLUS_TERMS - 1, -1, -1):
        series = series * (s * s) + 2 / (2 * term + 1)
    return tl.maximum(x, 0.0) + s * series
