"""Gathers the pairs that chose each expert into tiles. A pair is one choice of one token."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..interpreter_safe import loop

#: Up to this many pairs, each program finds its own tile, which saves the launch of `group`.
FEW_PAIRS = tl.constexpr(64)
_AT_ONCE = tl.constexpr(1024)


class Groups(NamedTuple):
    """All int32. With few pairs there are only `ids`, and None for the rest."""

    ids: Any
    #: The pairs that have an expert, sorted by it.
    order: Any
    #: [tiles, 3]: a tile's expert, its start in `order`, and the end of that expert's pairs.
    tiles: Any


def tile_count(pairs: int, experts: int, size: int) -> int:
    """Enough for any choices. Some will be empty."""
    return pairs if pairs <= FEW_PAIRS.value else min(pairs, pairs // size + experts)


@triton.jit(do_not_specialize=["pairs", "tiles", "size"])
def group(groups: Groups, pairs: tl.tensor, tiles: tl.tensor, size: tl.tensor) -> None:
    """One program for each expert, and none waits for another.

    An expert's first tile follows from the number of pairs before it alone: there is a tile for
    each of those, or else for each `size` of them and one more for each earlier expert.
    """
    expert, span = tl.program_id(0), tl.arange(0, _AT_ONCE)
    chunks = (pairs + _AT_ONCE - 1) // _AT_ONCE
    earlier = tl.full([_AT_ONCE], 0, tl.int32)
    for chunk in loop(0, chunks):
        pair = chunk * _AT_ONCE + span
        ids = tl.load(groups.ids + pair, pair < pairs, other=-1)
        earlier += ((ids >= 0) & (ids < expert)).to(tl.int32)
    start = tl.sum(earlier, 0)
    end = start
    for chunk in loop(0, chunks):
        pair = chunk * _AT_ONCE + span
        mine = (tl.load(groups.ids + pair, pair < pairs, other=-1) == expert).to(tl.int32)
        tl.store(groups.order + end + tl.cumsum(mine, 0) - 1, pair, mine != 0)
        end += tl.sum(mine, 0)

    first, last = (
        tl.minimum(start, start // size + expert),
        tl.minimum(end, end // size + expert + 1),
    )
    last = tl.where(expert == tl.num_programs(0) - 1, tiles, last)
    for chunk in loop(0, (last - first + _AT_ONCE - 1) // _AT_ONCE):
        tile = first + chunk * _AT_ONCE + span
        tl.store(groups.tiles + 3 * tile, expert, tile < last)
        tl.store(groups.tiles + 3 * tile + 1, start + (tile - first) * size, tile < last)
        tl.store(groups.tiles + 3 * tile + 2, end, tile < last)


@triton.jit
def members(
    groups: Groups, tile: tl.tensor, pairs: tl.tensor, experts: tl.tensor, SIZE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The tile's expert, or -1 if it is empty, and its SIZE pairs, padded with -1."""
    slot = tl.arange(0, SIZE)
    if groups.order is None:
        # A tile for each pair. Every SIZE-th pair of an expert takes those after it along.
        pair = tl.arange(0, FEW_PAIRS)
        expert = tl.load(groups.ids + tile)
        same = tl.load(groups.ids + pair, pair < pairs, other=-1) == expert
        before = tl.sum((same & (pair < tile)).to(tl.int32), 0)
        rank = tl.where(same, tl.cumsum(same.to(tl.int32), 0) - 1 - before, -1)
        chosen = tl.max(tl.where(rank == slot[:, None], pair, -1), 1)
        used = (before % SIZE == 0) & (expert >= 0) & (expert < experts)
    else:
        entry = groups.tiles + 3 * tile
        expert, start, end = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
        chosen = tl.load(groups.order + start + slot, start + slot < end, other=-1)
        used = start < end
    return tl.where(used, expert, -1), chosen
