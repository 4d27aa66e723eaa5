"""The online softmax of some queries of one sequence and KV head, over a span of its context.

Scores are in base 2. A partial result is (peak, total, sums): the highest score, the sum of
2**(score - peak), and the values summed with those weights.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..interpreter_safe import dot, loop, nan_unless, narrow
from .pages import add_values, key_rows, split_query, times_keys

NEVER = tl.constexpr(float("-inf"))
LOG2_E = tl.constexpr(1.4426950408889634)


class Cache(NamedTuple):
    """One layer's pages, and how they are attended to."""

    pages: tl.tensor
    page_stride: tl.tensor
    blocks: tl.tensor
    #: From the product of a query and a key's codes to a score.
    scale: tl.tensor
    window: tl.tensor


class Output(NamedTuple):
    out: tl.tensor
    stride: tl.tensor
    #: -inf for a head without one.
    sinks: tl.tensor
    #: From a value's codes to the value.
    scale: tl.tensor


@triton.jit
def attend(
    cache: Cache,
    query: tl.tensor,
    rope_query: tl.tensor,
    positions: tl.tensor,
    table: tl.tensor,
    kv_head: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    dtype: tl.constexpr,
    S: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The partial result of `query`, [rows, width], over the positions from `begin` to `end`.

    A block id outside the pages is not followed, and gives NaN to the rows that see it.
    """
    high, low, gain = split_query(query, S)
    gain *= cache.scale
    if S.rope_dim > 0:
        rope_high, _, rope_gain = split_query(rope_query, S)
        rope_gain *= cache.scale
    peak = tl.full([S.rows], NEVER, tl.float32)
    total = tl.full([S.rows], 0, tl.float32)
    sums = tl.full([S.rows, S.width], 0, tl.float32)
    first_head = cache.pages + kv_head.to(tl.int64) * S.head_bytes
    upcoming = _block_ids(table, begin // S.tile, begin, end, S)
    for step in loop(begin // S.tile, (end + (S.tile - 1)) // S.tile):
        keys = step * S.tile + tl.arange(0, S.tile)
        slots = keys % S.block_size
        # Fetched a step ahead by hand. Triton's pipeliner would pass them through shared memory,
        # forget that a page's tokens share one, and then load keys a byte at a time.
        blocks, upcoming = upcoming, _block_ids(table, step + 1, begin, end, S)
        mapped = (blocks >= 0) & (blocks < cache.blocks)
        heads = first_head + blocks.to(tl.int64) * cache.page_stride

        scores = times_keys(high, low, heads, slots, mapped, S)
        scores = scores * gain[:, None] + nan_unless(mapped)[None, :]
        if S.rope_dim > 0:
            turned = key_rows(heads, slots, mapped, dtype, S.head_dim, S.rope_dim, S.rope_width, S)
            nothing = tl.full([S.rows, S.tile], 0, tl.float32)
            scores += dot(rope_high, turned, nothing) * rope_gain[:, None]
        age = positions[:, None] - keys[None, :]
        scores = tl.where((age >= 0) & (age < cache.window), scores, NEVER)
        higher = tl.maximum(peak, tl.max(scores, 1))
        base = tl.where(higher == NEVER, 0.0, higher)  # a row may have seen nothing so far
        weights, kept = tl.exp2(scores - base[:, None]), tl.exp2(peak - base)
        peak, total = higher, total * kept + tl.sum(weights, 1)
        seen = mapped & (keys >= begin) & (keys < end)
        sums = add_values(sums * kept[:, None], weights, heads, slots, seen, dtype, S)
    return peak, total, sums


@triton.jit
def _block_ids(
    table: tl.tensor, step: tl.tensor, begin: tl.tensor, end: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    """For each token of a tile, its block; -1 if that has no position from `begin` to `end`."""
    entries = (step * S.tile + tl.arange(0, S.tile)) // S.block_size
    listed = (entries >= begin // S.block_size) & (entries * S.block_size < end)
    return tl.load(table + entries, mask=listed, other=-1)


@triton.jit
def finish(
    output: Output,
    peak: tl.tensor,
    total: tl.tensor,
    sums: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    live: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Adds the sinks and stores the `live` rows. One that has seen no key at all is NaN."""
    sinks = tl.load(output.sinks + heads, mask=live, other=NEVER) * LOG2_E
    top = tl.maximum(peak, sinks)
    kept = tl.exp2(peak - top)
    share = kept / (total * kept + tl.exp2(sinks - top)) + nan_unless(total > 0)
    result = narrow(sums * output.scale * share[:, None], output.out.dtype.element_ty)
    dims = tl.arange(0, S.width)[None, :]
    rows = output.out + tokens.to(tl.int64) * output.stride + heads * S.head_dim
    tl.store(rows[:, None] + dims, result, mask=live[:, None] & (dims < S.head_dim))
