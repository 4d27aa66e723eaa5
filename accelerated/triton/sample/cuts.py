"""Sums over a prefix of the token order, and the search for where one ends. Nothing is sorted."""

import triton
import triton.language as tl

from .logits import SPAN, TILE, Row, list_blocks, listed_blocks, read_blocks, read_maxima, to_place
from .noise import BLOCK

#: What is summed: one for each block's maximum, one for each token, or each token's mass.
BLOCKS, TOKENS, MASS = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


@triton.jit
def tally(
    row: Row,
    what: tl.constexpr,
    peak: tl.tensor,
    scale: tl.tensor,
    cut: tl.tensor,
    lead: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The sums over `cut` and over the earlier cut `lead`, then the places on each side of `lead`.

    Those are the last that `lead` keeps, and the first that only `cut` keeps (else `cut` itself).
    A token's mass is its probability before normalising; the best token's is 1.
    """
    width: tl.constexpr = SPAN if what == BLOCKS else TILE
    count = row.blocks if what == BLOCKS else list_blocks(row, cut)
    kept = tl.zeros((width,), tl.float64)
    leading = tl.zeros((width,), tl.float64)
    last = tl.full((width,), 2**63 - 1, tl.int64)
    following = cut + tl.zeros((width,), tl.int64)
    first = tl.zeros((), tl.int32)
    while first < count:
        if what == BLOCKS:
            maxima, blocks = read_maxima(row, first)
            x, tokens = maxima[:, None], blocks[:, None] * BLOCK + (BLOCK - 1)
        else:
            x, tokens = read_blocks(row, listed_blocks(row, first, count))
        places = to_place(x, tokens)
        weights = tl.exp((x - peak) * scale) if what == MASS else 1.0
        kept += tl.sum(tl.where(places >= cut, weights, 0.0), 1).to(tl.float64)
        leading += tl.sum(tl.where(places >= lead, weights, 0.0), 1).to(tl.float64)
        last = tl.minimum(last, tl.min(tl.where(places >= lead, places, 2**63 - 1), 1))
        following = tl.maximum(following, tl.max(tl.where(places < lead, places, cut), 1))
        first += width
    return tl.sum(kept), tl.sum(leading), tl.min(last), tl.max(following)


@triton.jit
def search(
    row: Row,
    what: tl.constexpr,
    peak: tl.tensor,
    scale: tl.tensor,
    cut: tl.tensor,
    target: tl.tensor,
) -> tl.tensor:
    """The first place at which the running sum reaches `target`, or `cut` if it never does.

    A bisection whose ends move to places that are taken, so gaps and ties cost few passes.
    """
    high = to_place(peak, tl.zeros((), tl.int32))
    while cut < high:
        middle = (cut >> 1) + (high >> 1) + ((cut | high) & 1)
        _kept, leading, last, following = tally(row, what, peak, scale, cut, middle)
        cut = tl.where(leading >= target, last, cut)
        high = tl.where(leading >= target, high, following)
    return cut


@triton.jit
def cut_by_count(row: Row, peak: tl.tensor, cut: tl.tensor, k: tl.tensor) -> tl.tensor:
    """Narrows `cut` to its first k >= 1 tokens."""
    # The best k blocks hold k tokens ahead of the last of them, so no other block needs reading.
    cut = search(row, BLOCKS, peak, 1.0, cut, k.to(tl.float64))
    return search(row, TOKENS, peak, 1.0, cut, k.to(tl.float64))
