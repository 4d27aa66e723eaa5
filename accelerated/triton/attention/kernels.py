"""The kernels of paged attention: the division of a batch into programs.

The host knows only the numbers of tokens and sequences, so each grid is an upper bound. A program
finds its own work in `query_lens`, and leaves if there is none. Neighbouring programs take the KV
heads of the same tokens, which lie side by side in a page.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..interpreter_safe import loop, widen
from .softmax import NEVER, Cache, Output, attend, finish

#: A decode is cut into at most this many splits, none but the last shorter than `SHORTEST_SPLIT`.
MOST_SPLITS = tl.constexpr(128)
SHORTEST_SPLIT = tl.constexpr(256)
#: The side of the tiles that `rotate` multiplies.
ROTATE_TILE = tl.constexpr(32)
_SEQS_AT_ONCE = tl.constexpr(256)
_SPLITS_AT_ONCE = tl.constexpr(16)

# Sizes that change from step to step must not each compile a variant.
_SIZES = ("seqs", "tokens", "table_width", "few", "splits", "count")


class Batch(NamedTuple):
    #: Already rotated, and fp32, if the keys are rotated.
    query: tl.tensor
    query_stride: tl.tensor
    #: Read only over latent pages.
    rope_query: tl.tensor
    rope_stride: tl.tensor
    block_tables: tl.tensor
    seq_lens: tl.tensor
    query_lens: tl.tensor


class Partials(NamedTuple):
    """What `decode` leaves for `merge`."""

    #: [decodes, 2]: the token, and the number of its splits.
    owners: tl.tensor
    #: [decodes, heads, splits], and for the sums [decodes, heads, splits, head_dim].
    peaks: tl.tensor
    totals: tl.tensor
    sums: tl.tensor


@triton.jit(do_not_specialize=_SIZES)
def prefill(
    batch: Batch,
    cache: Cache,
    output: Output,
    seqs: tl.tensor,
    tokens: tl.tensor,
    table_width: tl.tensor,
    few: tl.tensor,
    S: tl.constexpr,
) -> None:
    """For each sequence with more than `few` queries, a program takes `S.rows` of their heads."""
    # Backwards, so that a sequence's longest tasks start first.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    kv_head = program % S.kv_heads
    seq, start, task = _find(batch, program // S.kv_heads, seqs, tokens, few, False, S)
    if seq == seqs:
        return
    count, length = _lengths(batch, seq, tokens, table_width, S)
    rows = task * S.rows + tl.arange(0, S.rows)
    own, heads = rows // S.group, kv_head * S.group + rows % S.group
    live = (own < count) & (start + own < tokens)
    first = length - count + task * S.rows // S.group
    begin = tl.maximum(tl.maximum(first + 1, 0) - cache.window, 0)
    end = tl.minimum(length - count + (task * S.rows + S.rows - 1) // S.group + 1, length)
    query, rope = _load_query(batch, start + own, heads, live, S)
    table = batch.block_tables + seq.to(tl.int64) * table_width
    dtype: tl.constexpr = output.out.dtype.element_ty
    positions = length - count + own
    peak, total, sums = attend(cache, query, rope, positions, table, kv_head, begin, end, dtype, S)
    finish(output, peak, total, sums, start + own, heads, live, S)


@triton.jit(do_not_specialize=_SIZES)
def decode(
    batch: Batch,
    cache: Cache,
    output: Output,
    partials: Partials,
    seqs: tl.tensor,
    tokens: tl.tensor,
    table_width: tl.tensor,
    few: tl.tensor,
    S: tl.constexpr,
) -> None:
    """For each token of the other sequences, a program takes one split of its context.

    It takes up to `S.rows` heads of a group at once, so that each cached byte is read once.
    """
    CHUNKS: tl.constexpr = (S.group + S.rows - 1) // S.rows
    split, splits = tl.program_id(1), tl.num_programs(1)
    task, part = tl.program_id(0) // (S.kv_heads * CHUNKS), tl.program_id(0) % (S.kv_heads * CHUNKS)
    kv_head, members = part // CHUNKS, part % CHUNKS * S.rows + tl.arange(0, S.rows)
    owner, speaks = partials.owners + 2 * task, (part == 0) & (split == 0)
    seq, start, own = _find(batch, task, seqs, tokens, few, True, S)
    if (seq == seqs) | (start + own >= tokens):
        tl.store(owner + 1, 0, mask=speaks)
        return
    count, length = _lengths(batch, seq, tokens, table_width, S)
    end = tl.maximum(length - count + own + 1, 0)
    begin = tl.maximum(end - cache.window, 0)
    # Splits meet at the edges of tiles, and share out the real length, not the table's.
    origin = begin // S.tile * S.tile
    span = tl.maximum(((end - origin - 1) // S.tile // splits + 1) * S.tile, SHORTEST_SPLIT)
    used = tl.maximum(end - origin - 1, 0) // span + 1
    tl.store(owner, start + own, mask=speaks)
    tl.store(owner + 1, used, mask=speaks)
    if split >= used:
        return

    heads, live = kv_head * S.group + members, members < S.group
    token = tl.full([S.rows], start + own, tl.int32)
    positions = tl.full([S.rows], end - 1, tl.int32)
    query, rope = _load_query(batch, token, heads, live, S)
    table = batch.block_tables + seq.to(tl.int64) * table_width
    begin = tl.maximum(begin, origin + split * span)
    end = tl.minimum(end, origin + (split + 1) * span)
    dtype: tl.constexpr = output.out.dtype.element_ty
    peak, total, sums = attend(cache, query, rope, positions, table, kv_head, begin, end, dtype, S)
    if used == 1:
        finish(output, peak, total, sums, token, heads, live, S)
    else:
        at = (task.to(tl.int64) * (S.kv_heads * S.group) + heads) * splits + split
        dims = tl.arange(0, S.width)[None, :]
        tl.store(partials.peaks + at, peak, mask=live)
        tl.store(partials.totals + at, total, mask=live)
        mask = live[:, None] & (dims < S.head_dim)
        tl.store(partials.sums + at[:, None] * S.head_dim + dims, sums, mask=mask)


@triton.jit(do_not_specialize=_SIZES)
def merge(output: Output, partials: Partials, splits: tl.tensor, S: tl.constexpr) -> None:
    """A program finishes one head of one token that `decode` split."""
    row = tl.program_id(0)
    owner = partials.owners + 2 * (row // (S.kv_heads * S.group))
    used = tl.load(owner + 1)
    if used < 2:
        return
    first, every = row.to(tl.int64) * splits, tl.arange(0, MOST_SPLITS)[None, :]
    peaks = tl.load(partials.peaks + first + every, mask=every < used, other=NEVER)
    totals = tl.load(partials.totals + first + every, mask=every < used, other=0.0)
    peak = tl.max(peaks, 1)
    total = tl.sum(totals * tl.exp2(peaks - peak[:, None]), 1)
    dims = tl.arange(0, S.width)[None, :]
    sums = tl.full([_SPLITS_AT_ONCE, S.width], 0, tl.float32)
    for step in loop(0, (used + (_SPLITS_AT_ONCE - 1)) // _SPLITS_AT_ONCE):
        some = step * _SPLITS_AT_ONCE + tl.arange(0, _SPLITS_AT_ONCE)[:, None]
        own_peaks = tl.load(partials.peaks + first + some, mask=some < used, other=NEVER)
        mask = (some < used) & (dims < S.head_dim)
        own = tl.load(partials.sums + (first + some) * S.head_dim + dims, mask=mask, other=0.0)
        sums += own * tl.exp2(own_peaks - peak[:, None])
    token = tl.full([1], tl.load(owner), tl.int32)
    head = tl.full([1], row % (S.kv_heads * S.group), tl.int32)
    finish(output, peak, total, tl.sum(sums, 0)[None, :], token, head, head >= 0, S)


@triton.jit(do_not_specialize=_SIZES)
def rotate(
    query: tl.tensor,
    query_stride: tl.tensor,
    rotation: tl.tensor,
    rotated: tl.tensor,
    count: tl.tensor,
    S: tl.constexpr,
) -> None:
    """rotated = query @ rotation, in fp32, for `count` rows: the keys are never rotated back."""
    HEADS: tl.constexpr = S.kv_heads * S.group
    side = tl.arange(0, ROTATE_TILE)
    rows = (tl.program_id(0).to(tl.int64) * ROTATE_TILE + side)[:, None]
    columns = (tl.program_id(1) * ROTATE_TILE + side)[None, :]
    starts = query + rows // HEADS * query_stride + rows % HEADS * S.head_dim
    product = tl.full([ROTATE_TILE, ROTATE_TILE], 0, tl.float32)
    for first in range(0, S.head_dim, ROTATE_TILE):
        across, down = first + side[None, :], first + side[:, None]
        left = tl.load(starts + across, mask=(rows < count) & (across < S.head_dim), other=0.0)
        inside = (down < S.head_dim) & (columns < S.head_dim)
        right = tl.load(rotation + down * S.head_dim + columns, mask=inside, other=0.0)
        product = tl.dot(widen(left), right, product, input_precision="ieee")
    mask = (rows < count) & (columns < S.head_dim)
    tl.store(rotated + rows * S.head_dim + columns, product, mask=mask)


@triton.jit
def _find(
    batch: Batch,
    task: tl.tensor,
    seqs: tl.tensor,
    tokens: tl.tensor,
    few: tl.tensor,
    DECODE: tl.constexpr,
    S: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A task's sequence (`seqs` if it has none), that one's first token, and its place there."""
    seq, start, place, listed = 0, 0, task, 0
    for step in loop(0, (seqs + (_SEQS_AT_ONCE - 1)) // _SEQS_AT_ONCE):
        some = step * _SEQS_AT_ONCE + tl.arange(0, _SEQS_AT_ONCE)
        counts = tl.load(batch.query_lens + some, mask=some < seqs, other=0)
        counts = tl.minimum(tl.maximum(counts, 0), tokens)
        if DECODE:
            tasks = tl.where(counts <= few, counts, 0)
        else:
            tasks = tl.where(counts > few, (counts * S.group + (S.rows - 1)) // S.rows, 0)
        passed = ((listed + tl.cumsum(tasks, 0) <= task) & (some < seqs)).to(tl.int32)
        seq += tl.sum(passed, 0)
        start = tl.minimum(start + tl.sum(passed * counts, 0), tokens)
        place -= tl.sum(passed * tasks, 0)
        listed = tl.minimum(listed + tl.sum(tasks, 0), task + 1)
    return seq, start, place


@triton.jit
def _lengths(
    batch: Batch, seq: tl.tensor, tokens: tl.tensor, table_width: tl.tensor, S: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A sequence's queries and tokens. One whose length cannot be right has no tokens."""
    count, length = tl.load(batch.query_lens + seq), tl.load(batch.seq_lens + seq)
    possible = (count <= length) & ((length - 1) // S.block_size < table_width)
    return tl.minimum(count, tokens), tl.where(possible, length, 0)


@triton.jit
def _load_query(
    batch: Batch, tokens: tl.tensor, heads: tl.tensor, live: tl.tensor, S: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """With its RoPE part, which without latent pages is of no use."""
    dims = tl.arange(0, S.width)[None, :]
    rows = batch.query + tokens.to(tl.int64) * batch.query_stride + heads * S.head_dim
    query = tl.load(rows[:, None] + dims, mask=live[:, None] & (dims < S.head_dim), other=0.0)
    rope = query
    if S.rope_dim > 0:
        turned = tl.arange(0, S.rope_width)[None, :]
        starts = batch.rope_query + tokens.to(tl.int64) * batch.rope_stride + heads * S.rope_dim
        inside = live[:, None] & (turned < S.rope_dim)
        rope = tl.load(starts[:, None] + turned, mask=inside, other=0.0)
    return query, rope
