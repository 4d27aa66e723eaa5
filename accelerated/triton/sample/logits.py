"""One row of logits as the sampler sees it: a tile of blocks at a time, widened, masked, edited.

A token's place in the order (highest logit first, then lowest id) is one int64, which is larger
for earlier places. Every filter keeps a prefix of that order, so a kept set is its last place: a
cut.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ....reference.sampling.sampling_params import FP32_MAX
from ...sampling import PLAN_FIELDS
from ..interpreter_safe import load_fp32
from .noise import BLOCK

#: The blocks whose logits a program holds at once, and those whose maxima it does.
TILE = tl.constexpr(16)
SPAN = tl.constexpr(2048)

NEVER = tl.constexpr(float("-inf"))
LARGEST = tl.constexpr(FP32_MAX)
LAST_ID = tl.constexpr(2**31 - 1)

PLAN_SIZE = tl.constexpr(len(PLAN_FIELDS))
_ONLY_EDITED = tl.constexpr(PLAN_FIELDS.index("only_edited"))
_FIRST_EDIT = tl.constexpr(PLAN_FIELDS.index("first_edit"))
_EDIT_COUNT = tl.constexpr(PLAN_FIELDS.index("edit_count"))
_FIRST_MASK_WORD = tl.constexpr(PLAN_FIELDS.index("first_mask_word"))


class Row(NamedTuple):
    """Pointers to one row's part of each array, and the sizes of those parts."""

    logits: tl.tensor
    vocab_size: tl.tensor
    edit_ids: tl.tensor
    edit_terms: tl.tensor
    edit_count: tl.tensor
    only_edited: tl.tensor
    #: Bit t % 32 of word t // 32 allows token t, if the row is `masked`.
    mask: tl.tensor
    masked: tl.tensor
    blocks: tl.tensor
    #: The highest logit of each block, by which later passes skip most blocks.
    maxima: tl.tensor
    #: Scratch for the ids of the blocks that a pass is to read.
    listed: tl.tensor


class Batch(NamedTuple):
    """The arguments that every kernel of the sampler takes."""

    logits: tl.tensor
    logits_stride: tl.tensor
    vocab_size: tl.tensor
    plans: tl.tensor
    edit_ids: tl.tensor
    edit_terms: tl.tensor
    masks: tl.tensor
    #: [rows, 2, blocks]: of the raw logits, then of the masked and edited ones.
    maxima: tl.tensor
    listed: tl.tensor


@triton.jit
def open_row(batch: Batch, index: tl.tensor, edited: tl.tensor) -> Row:
    """Row `index` (int64): with its mask and edits, or if `edited` is false as it came."""
    plan = batch.plans + index * PLAN_SIZE
    first = tl.load(plan + _FIRST_EDIT)
    vocab_size = batch.vocab_size + tl.zeros((), tl.int32)  # Triton makes a constant of a 1
    blocks = (vocab_size + BLOCK - 1) // BLOCK
    edit_count = tl.where(edited, tl.load(plan + _EDIT_COUNT), 0).to(tl.int32)
    first_word = tl.load(plan + _FIRST_MASK_WORD)
    masked = tl.where(edited, first_word, -1) >= 0
    return Row(
        batch.logits + index * batch.logits_stride,
        vocab_size,
        batch.edit_ids + first,
        batch.edit_terms + 3 * first,
        edit_count,
        tl.load(plan + _ONLY_EDITED) != 0,
        batch.masks + first_word,
        masked,
        blocks,
        batch.maxima + (2 * index + (masked | (edit_count > 0)).to(tl.int64)) * blocks,
        batch.listed + index * blocks,
    )


@triton.jit
def to_place(x: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    bits = x.to(tl.int32, bitcast=True)
    ordered = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)  # -0 and +0 meet at 0
    return (ordered.to(tl.int64) << 32) | (tokens ^ LAST_ID).to(tl.int64)


@triton.jit
def token_at(place: tl.tensor) -> tl.tensor:
    return place.to(tl.int32) ^ LAST_ID


@triton.jit
def cut_at(lowest: tl.tensor) -> tl.tensor:
    """The cut that keeps every finite logit from `lowest` up."""
    return to_place(tl.maximum(lowest, -LARGEST), tl.full((), LAST_ID, tl.int32))


@triton.jit
def _sanitize(x: tl.tensor) -> tl.tensor:
    """NaN becomes -inf, and +inf the largest finite value."""
    return tl.where(x > NEVER, tl.minimum(x, LARGEST), NEVER)


@triton.jit
def _first_edit_from(row: Row, tokens: tl.tensor, start: tl.tensor, span: tl.tensor) -> tl.tensor:
    """Binary search for each token's edit or the next one, at most `span` on from `start`."""
    step = tl.full((), 1, tl.int32)
    while 2 * step <= span:
        step *= 2
    at = start + tl.zeros_like(tokens)
    while step > 0:
        probe = at + step - 1
        ids = tl.load(row.edit_ids + probe, mask=probe < row.edit_count, other=LAST_ID)
        at = tl.where(ids < tokens, at + step, at)
        step //= 2
    return at


@triton.jit
def _edit(row: Row, x: tl.tensor, blocks: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    starts = _first_edit_from(row, blocks * BLOCK, 0, row.edit_count)
    ends = _first_edit_from(row, (blocks + 1) * BLOCK, starts, tl.minimum(row.edit_count, BLOCK))
    at = _first_edit_from(row, tokens, starts[:, None], tl.max(ends - starts))
    found = tl.load(row.edit_ids + at, mask=at < row.edit_count, other=-1) == tokens
    terms = row.edit_terms + 3 * at
    x = _sanitize(x + tl.load(terms, mask=found, other=0.0))
    repetition = tl.load(terms + 1, mask=found, other=1.0)
    x = _sanitize(tl.where(x > 0, tl.div_rn(x, repetition), x * repetition))
    x = _sanitize(x - tl.load(terms + 2, mask=found, other=0.0))
    return tl.where(row.only_edited & ~found, NEVER, x)


@triton.jit
def read_blocks(row: Row, blocks: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The logits and ids [n, BLOCK] of `blocks` [n]. Past the vocabulary, logits are -inf."""
    tokens = blocks[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    x = _sanitize(load_fp32(row.logits + tokens, tokens < row.vocab_size, NEVER))
    if row.masked:
        words = tl.load(row.mask + (tokens >> 5), mask=tokens < row.vocab_size, other=0)
        x = tl.where(((words >> (tokens & 31)) & 1) != 0, x, NEVER)
    if row.edit_count > 0:
        x = _edit(row, x, blocks, tokens)
    return x, tokens


@triton.jit
def read_maxima(row: Row, first: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The maxima and ids [SPAN] of the blocks from `first` on."""
    blocks = first + tl.arange(0, SPAN)
    return tl.load(row.maxima + blocks, mask=blocks < row.blocks, other=NEVER), blocks


@triton.jit
def find_peak(row: Row) -> tuple[tl.tensor, tl.tensor]:
    """The highest logit, and the first block that has it."""
    peak = tl.full((), NEVER, tl.float32)
    block = tl.zeros((), tl.int32)
    first = tl.zeros((), tl.int32)
    while first < row.blocks:
        maxima, blocks = read_maxima(row, first)
        highest = tl.max(maxima)
        block = tl.where(
            highest > peak, tl.min(tl.where(maxima == highest, blocks, LAST_ID)), block
        )
        peak = tl.maximum(peak, highest)
        first += SPAN
    return peak, block


@triton.jit
def append_listed(row: Row, count: tl.tensor, blocks: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """Lists the `wanted` of `blocks` after the first `count`, and returns the new count."""
    ones = (wanted & (blocks < row.blocks)).to(tl.int32)
    tl.debug_barrier()  # the last list may still be being read
    tl.store(row.listed + count + tl.cumsum(ones) - 1, blocks, mask=ones != 0)
    tl.debug_barrier()
    return count + tl.sum(ones)


@triton.jit
def list_blocks(row: Row, cut: tl.tensor) -> tl.tensor:
    """Lists the blocks in which `cut` may keep a token, and returns their count."""
    count = tl.zeros((), tl.int32)
    first = tl.zeros((), tl.int32)
    while first < row.blocks:
        maxima, blocks = read_maxima(row, first)
        count = append_listed(row, count, blocks, to_place(maxima, blocks * BLOCK) >= cut)
        first += SPAN
    return count


@triton.jit
def listed_blocks(row: Row, first: tl.tensor, count: tl.tensor) -> tl.tensor:
    """A tile of the list, filled up with the block past the last."""
    at = first + tl.arange(0, TILE)
    return tl.load(row.listed + at, mask=at < count, other=row.blocks)
