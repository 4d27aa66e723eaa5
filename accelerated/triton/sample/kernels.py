"""The sampler's kernels. `find_maxima` reads the logits once; the others read what they must."""

import triton
import triton.language as tl

from ...sampling import PLAN_FIELDS, REPORT_FIELDS
from .cuts import MASS, TOKENS, cut_by_count, search, tally
from .logits import (
    LAST_ID,
    NEVER,
    PLAN_SIZE,
    SPAN,
    TILE,
    Batch,
    Row,
    append_listed,
    cut_at,
    find_peak,
    list_blocks,
    listed_blocks,
    open_row,
    read_blocks,
    read_maxima,
    to_place,
    token_at,
)
from .noise import BLOCK, gumbel, shortest_wait

_GREEDY = tl.constexpr(PLAN_FIELDS.index("greedy"))
_SCALE = tl.constexpr(PLAN_FIELDS.index("scale"))
_MIN_P_OFFSET = tl.constexpr(PLAN_FIELDS.index("min_p_offset"))
_TOP_K = tl.constexpr(PLAN_FIELDS.index("top_k"))
_TOP_P = tl.constexpr(PLAN_FIELDS.index("top_p"))
_PROCESSED = tl.constexpr(PLAN_FIELDS.index("processed"))
_TOP = tl.constexpr(PLAN_FIELDS.index("top"))
_KEY = tl.constexpr(PLAN_FIELDS.index("key"))
_GIVEN = tl.constexpr(PLAN_FIELDS.index("given"))
_FIRST_TOP = tl.constexpr(PLAN_FIELDS.index("first_top"))
_REPORT_SIZE = tl.constexpr(len(REPORT_FIELDS))

# Covers the rounding of the logarithms, which need not be monotonic.
_SLACK = tl.constexpr(2.0**-10)


@triton.jit
def _load_double(field: tl.tensor) -> tl.tensor:
    return tl.load(field).to(tl.float64, bitcast=True)


@triton.jit
def find_maxima(batch: Batch, edited: tl.constexpr) -> None:
    """A program for each tile of each row.

    Edits take many registers, so the rows that have them or a mask get a launch of their own.
    """
    tiles = (batch.vocab_size + TILE * BLOCK - 1) // (TILE * BLOCK)
    row = open_row(batch, (tl.program_id(0) // tiles).to(tl.int64), edited)
    if edited and (row.edit_count == 0) & ~row.masked:
        return
    blocks = tl.program_id(0) % tiles * TILE + tl.arange(0, TILE)
    x, _tokens = read_blocks(row, blocks)
    tl.store(row.maxima + blocks, tl.max(x, 1), mask=blocks < row.blocks)


@triton.jit
def _bounds(
    row: Row, peak: tl.tensor, scale: tl.tensor, key: tl.tensor, cut: tl.tensor, first: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """For the blocks from `first` on, a score that none of their kept tokens exceeds."""
    maxima, blocks = read_maxima(row, first)
    bounds = (maxima - peak) * scale + (_SLACK - tl.log(shortest_wait(key, blocks)))
    return tl.where(to_place(maxima, blocks * BLOCK) >= cut, bounds, NEVER), blocks


@triton.jit
def _best_of(
    row: Row, peak: tl.tensor, scale: tl.tensor, key: tl.tensor, cut: tl.tensor, blocks: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The best score among the kept tokens of `blocks`, and the place of the token that has it."""
    x, tokens = read_blocks(row, blocks)
    places = to_place(x, tokens)
    scores = tl.where(places >= cut, (x - peak) * scale + gumbel(key, blocks, tokens), NEVER)
    score = tl.max(scores)
    token = tl.min(tl.where(scores == score, tokens, LAST_ID))
    return score, tl.max(tl.where(tokens == token, places, cut))


@triton.jit
def _draw_among(
    row: Row, peak: tl.tensor, scale: tl.tensor, key: tl.tensor, cut: tl.tensor
) -> tl.tensor:
    """The place of the Gumbel-max draw, by branch and bound over the blocks."""
    highest = tl.full((), NEVER, tl.float32)
    likeliest = tl.zeros((), tl.int32)
    first = tl.zeros((), tl.int32)
    while first < row.blocks:
        bounds, blocks = _bounds(row, peak, scale, key, cut, first)
        bound, at = tl.max(bounds, 0, return_indices=True)
        likeliest = tl.where(bound > highest, first + at, likeliest)
        highest = tl.maximum(highest, bound)
        first += SPAN
    to_beat, winner = _best_of(row, peak, scale, key, cut, likeliest + tl.arange(0, 1))

    count = tl.zeros((), tl.int32)
    first = tl.zeros((), tl.int32)
    while first < row.blocks:
        bounds, blocks = _bounds(row, peak, scale, key, cut, first)
        count = append_listed(row, count, blocks, (bounds >= to_beat) & (bounds > NEVER))
        first += SPAN

    best = tl.full((), NEVER, tl.float32)
    first = tl.zeros((), tl.int32)
    while first < count:
        score, place = _best_of(row, peak, scale, key, cut, listed_blocks(row, first, count))
        winner = tl.where(score > best, place, winner)
        best = tl.maximum(best, score)
        first += TILE
    return winner


@triton.jit
def draw(batch: Batch, tokens: tl.tensor, cuts: tl.tensor) -> None:
    """A program for each row. It also leaves what min-p and top-k keep in `cuts`."""
    index = tl.program_id(0).to(tl.int64)
    plan = batch.plans + index * PLAN_SIZE
    row = open_row(batch, index, True)
    peak, peak_block = find_peak(row)
    token = tl.load(plan + _GIVEN)
    cut = cut_at(peak + _load_double(plan + _MIN_P_OFFSET).to(tl.float32))
    if (token < 0) & (peak > NEVER):
        if tl.load(plan + _GREEDY) != 0:
            x, ids = read_blocks(row, peak_block + tl.arange(0, 1))
            winner = tl.max(to_place(x, ids))
        else:
            if tl.load(plan + _TOP_K) > 0:
                cut = cut_by_count(row, peak, cut, tl.load(plan + _TOP_K))
            scale = _load_double(plan + _SCALE).to(tl.float32)
            top_p = _load_double(plan + _TOP_P)
            # Top-p's tokens are never listed: a winner with too much mass ahead of it is rejected,
            # along with every token behind it.
            total = tl.zeros((), tl.float64)
            winner = cut - 1
            rejected = tl.full((), True, tl.int1)
            while rejected:
                among = winner + 1
                winner = _draw_among(row, peak, scale, tl.load(plan + _KEY), among)
                rejected = top_p < 1
                if rejected:
                    kept, ahead, _last, _next = tally(row, MASS, peak, scale, among, winner + 1)
                    total = tl.maximum(total, kept)
                    rejected = ahead >= top_p * total
        token = token_at(winner).to(tl.int64)
    tl.store(tokens + index, token)
    tl.store(cuts + index, cut)


@triton.jit
def _write_kept(
    row: Row, cut: tl.tensor, ids: tl.tensor, logits: tl.tensor, room: tl.tensor
) -> tl.tensor:
    """Writes the tokens that `cut` keeps, and returns their count."""
    count = list_blocks(row, cut)
    written = tl.zeros((), tl.int32)
    first = tl.zeros((), tl.int32)
    while first < count:
        x, tokens = read_blocks(row, listed_blocks(row, first, count))
        ones = (to_place(x, tokens) >= cut).to(tl.int32)
        in_block = tl.sum(ones, 1)
        at = (written + tl.cumsum(in_block) - in_block)[:, None] + tl.cumsum(ones, 1) - 1
        tl.store(ids + at, tokens, mask=(ones != 0) & (at < room))
        tl.store(logits + at, x, mask=(ones != 0) & (at < room))
        written += tl.sum(in_block)
        first += TILE
    return tl.minimum(written, room.to(tl.int32))


@triton.jit
def report(
    batch: Batch,
    tokens: tl.tensor,
    cuts: tl.tensor,
    reports: tl.tensor,
    top_ids: tl.tensor,
    top_logits: tl.tensor,
) -> None:
    """A program for each row, which does nothing unless the row asked for logprobs."""
    index = tl.program_id(0).to(tl.int64)
    plan = batch.plans + index * PLAN_SIZE
    top = tl.load(plan + _TOP)
    token = tl.load(tokens + index).to(tl.int32)
    if (top < 0) | (token < 0):
        return
    processed = tl.load(plan + _PROCESSED) != 0
    row = open_row(batch, index, processed)
    peak, _block = find_peak(row)
    x, ids = read_blocks(row, token // BLOCK + tl.arange(0, 1))
    logit = tl.max(tl.where(ids == token, x, NEVER))
    place = to_place(logit, token)

    scale = tl.where(processed, _load_double(plan + _SCALE).to(tl.float32), 1.0)
    cut = tl.where(processed, tl.load(cuts + index), cut_at(tl.full((), NEVER, tl.float32)))
    mass, _leading, _last, _next = tally(row, MASS, peak, scale, cut, cut)
    top_p = _load_double(plan + _TOP_P)
    if processed & (top_p < 1):
        # The search sums in another order than the draw did, so at a near-tie it may stop short.
        cut = tl.minimum(search(row, MASS, peak, scale, cut, top_p * mass), place)
        mass, _leading, _last, _next = tally(row, MASS, peak, scale, cut, cut)
    rank, _leading, _last, _next = tally(row, TOKENS, peak, scale, place, place)

    found = tl.zeros((), tl.int32)
    if top > 0:
        first_top = tl.load(plan + _FIRST_TOP)
        if top < row.vocab_size:
            cut = cut_by_count(row, peak, cut, top)
        found = _write_kept(row, cut, top_ids + first_top, top_logits + first_top, top)

    out = reports + index * _REPORT_SIZE
    tl.store(out, logit.to(tl.float64))
    tl.store(out + 1, rank)
    tl.store(out + 2, peak.to(tl.float64))
    tl.store(out + 3, mass)
    tl.store(out + 4, found.to(tl.float64))
