"""Paged attention.

The oracle attends to what `KvLayout.read` gives, so a lossy format's own error is not the kernel's.
Every slot that no query sees is NaN, and every such entry of a block table is out of range.

Budget: a softmax weight p has a relative error of its score's `sum_error`, plus U32 |score - peak|
for the subtraction, plus 4 U32 for exp. That moves the output by p (value - output) times as much.
A kernel may also round p to the dtype, as matrix units need. Both errors are independent between
positions, and add as a root sum of squares. To them come the `sum_error` of the weighted values,
which covers the total too, and one rounding of the result. Last, a weight near the bottom of fp32's
range may be flushed to zero, which shows only where a sink leaves all of them that small.

A codec adds only what reading its codes in place costs:

- fp8: the layer's scale is rounded to fp32 and multiplied in, two more roundings of a score.
- Rotated keys: the score is summed in the rotated basis, and multiplied by the key's factor. Each
  coordinate of the rotated query has a `sum_error` of its own, which the key's coordinate weighs.
  Neither the rotated query nor a centroid may be rounded to the dtype.
- Uniform values: a kernel may sum (p step) code and p low apart, and round p step as it may p. So
  value - low joins the value as a term of the sum.
- Integral codecs: the other side of their product may be rounded to 16 bits. An element of the
  query, in the keys' basis, then errs by up to half of 1/32767 of the largest (more above 256
  dimensions, or the sum would overflow), which the key's element weighs. Each p step errs by that
  share of the row's largest, which the code's distance from the middle weighs. These errors are
  even and independent, and are allowed seven standard deviations, as a `sum_error` is.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from ...ops.op import Arguments, Bound
from ...reference.formats.kv_codecs import Codec, Fp8, Rotated, Uniform
from ...reference.formats.kv_layout import KvLayout
from ...reference.formats.turboquant import rotation
from ...reference.ops.attention import AttentionSpec
from ..harness import real_sizes as real
from ..harness.budget import U32, Expected, rounded_once, roundoff, sum_error
from ..harness.buffers import Buffers
from ..harness.record import NO_ROW, Case, Tensors
from .shared.layouts import CacheRecord, Geometry, plain, poisoned_pages, quantized, usual
from .shared.values import around, mask_of, normal

_STRIP, _SEGMENT = 16, 256  # positions
_TILE_ROWS, _ITEM_ROWS = 6, 96  # a row is one head of one token
_HIGHEST_WORD, _HIGHEST_SUM = 2**15 - 1, 2**31 - 1
_EVEN_ERROR = 7 / math.sqrt(12)  # in steps
_FLUSHED_WEIGHT = 2.0**-125
_SCORES_AT_ONCE = 1 << 21  # bounds the oracle's memory in a long prefill
_QUERIES_AT_ONCE = 128  # a piece of a prefill leaves out the keys that none of its queries see
_SEQUENCES_APART = 8
_ODD: tuple[Geometry, ...] = (
    (1, 1, 1),
    (5, 3, 7),
    (15, 1, 16),
    (17, 2, 33),
    (16, 1, 15),
    (16, 1, 17),
)
_WIDE: tuple[Geometry, ...] = (32, 2, 64), (48, 1, 80), (16, 1, 96), (512, 1, 128)

_dot, _mix = partial(torch.einsum, "qhd,khd->qhk"), partial(torch.einsum, "qhk,khd->qhd")


@dataclass(frozen=True)
class AttentionCase(Case):
    layout: KvLayout
    lengths: tuple[int, ...]
    #: One for each sequence; by default all 1.
    queries: tuple[int, ...] | None = None
    #: Heads for each KV head.
    group: int = 2
    window: int | None = None
    sinks: bool = False
    #: "peaked" scores span more than exp's range; "offset" keys share a large constant.
    scores: Literal["normal", "peaked", "offset", "equal"] = "normal"
    #: "flat" keys and values are partly zero or constant. With "nan", the first sequence has one
    #: in a key and the second one in a value. With "signs", nearly all elements, and the queries',
    #: are the greatest.
    contents: Literal["normal", "huge", "flat", "nan", "signs"] = "normal"
    #: By default it follows from `scores` and the head size.
    softmax_scale: float | None = None
    #: The batch has its `lengths` and `queries` this many times over.
    repeats: int | None = None
    #: Whether its pages lie far into a large pool, so that block ids, slots and offsets are large.
    far: bool = False

    @property
    def magnitude(self) -> float:
        """Of keys and values. Queries are as much smaller."""
        if self.contents != "huge":
            return 1.0
        return 2e3 if self.layout.dtype == torch.float16 else 1e15

    @property
    def seq_lens(self) -> tuple[int, ...]:
        return self.lengths * (self.repeats or 1)

    @property
    def query_lens(self) -> tuple[int, ...]:
        queries = (1,) * len(self.lengths) if self.queries is None else self.queries
        return queries * (self.repeats or 1)

    @property
    def scale(self) -> float:
        if self.softmax_scale is not None:
            return self.softmax_scale
        factor = {"peaked": 40.0, "equal": 0.0}.get(self.scores, 1.0)
        return factor / math.sqrt(self.layout.head_dim)

    def seen(self, length: int, queries: int) -> Tensor:
        """The positions that any of a sequence's queries sees."""
        return torch.arange(self.first_seen(length, queries) if queries else length, length)

    def first_seen(self, length: int, queries: int) -> int:
        return max(0, length - queries + 1 - self.window) if self.window else 0


class AttentionRecord(CacheRecord[AttentionCase]):
    op = "attention"
    per_token: ClassVar[tuple[str, ...]] = ("query",)

    def cases(self) -> Iterator[AttentionCase]:
        for layout in plain(16, 2, 32):
            yield from (*_shapes(layout), *_contents(layout))
        for geometry in (*_ODD, *_WIDE):
            yield from map(_two_segments, plain(*geometry))
        for layout in quantized(16, 2, 32, torch.bfloat16):
            yield AttentionCase(layout, (270, 1, 40), (9, 1, 20), sinks=True, strided=True)
            yield AttentionCase(layout, (_SEGMENT + 1,), group=7)
            yield from _contents(layout)
        for layout in quantized(16, 2, 64, torch.float16, scaled=False):
            yield AttentionCase(layout, (70, 33), (1, 7), window=40, scores="offset")
        for geometry in ((5, 3, 7), (17, 1, 33), (48, 1, 80), (16, 1, 96), (32, 1, 128)):
            for layout in quantized(*geometry, torch.bfloat16):
                yield AttentionCase(layout, (50, 67), (1, 7), strided=True)
        for layout in quantized(16, 1, real.HEAD_DIM, torch.bfloat16):
            if layout.key.integral:  # the largest integer sums
                yield AttentionCase(layout, (_SEGMENT,), (2,), contents="signs")

    def essential_cases(self) -> Iterator[AttentionCase]:
        """A GPU merges 16 segments at a time, and looks through 256 sequences at a time."""
        yield AttentionCase(usual(head_dim=16), (17 * _SEGMENT + 1,), group=1)
        yield AttentionCase(usual(head_dim=16), (0, 0, 0, 0, 10), (0, 0, 0, 0, 9), repeats=52)

    def slow_cases(self) -> Iterator[AttentionCase]:
        for layout in quantized(16, 2, 48):
            yield from (*_shapes(layout), *_contents(layout))
        for geometry in (*_ODD, *_WIDE):
            yield from map(_two_segments, quantized(*geometry))

    def large_cases(self) -> dict[str, AttentionCase]:
        case, narrow, prefill = AttentionCase, usual(head_dim=16), (real.TOKENS,)
        return {
            "context": case(usual(), (real.CONTEXT,)),
            "tokens": case(narrow, prefill, prefill, group=1, window=_STRIP),
            "prefill": case(narrow, (2100,), (1030,), group=1),
            "sequences": case(narrow, (20, 3), repeats=-(-real.SEQUENCES // 2)),
            "window": case(usual(), (2 * real.WINDOW,), (2,), window=real.WINDOW),
            "position": case(usual(head_dim=8), (real.LONGEST_CONTEXT,), (3,), window=300),
            "heads": case(usual(), (300, 9), (1, 5), group=real.HEADS, sinks=True),
            "KV heads": case(usual(kv_heads=real.HEADS), (40, 9), (1, 5), group=1),
            "head size": case(usual(head_dim=real.HEAD_DIM), (300, 9), (1, 5)),
            "block size": case(usual(real.BLOCK_SIZE), (2 * real.BLOCK_SIZE + 5, 9), (1, 5)),
        }

    def far_cases(self) -> dict[str, AttentionCase]:
        return {
            "block index": AttentionCase(usual(), (40, 9), (1, 3), far=True),
            "row offset": AttentionCase(usual(), (20, 9), (1, 3), spread=True),
        }

    def inputs(self, case: AttentionCase, rng: torch.Generator) -> Tensors:
        layout, seqs = case.layout, len(case.seq_lens)
        width = max(case.lengths, default=0) // layout.block_size + 1
        spans = list(zip(case.seq_lens, case.query_lens, strict=True))
        unseen = min((case.first_seen(*span) for span in spans), default=0) // layout.block_size
        blocks = torch.randperm(seqs * (width - unseen), generator=rng).view(seqs, width - unseen)
        tables = torch.full((seqs, width), NO_ROW, dtype=torch.int32)
        pages = poisoned_pages(layout, max(1, blocks.numel()))
        for s, (length, queries) in enumerate(spans):
            positions = case.seen(length, queries)
            used = (positions // layout.block_size).unique()
            tables[s, used] = blocks[s, used - unseen].int()
            key, value = _vectors(case, rng, s, len(positions))
            self.write(layout, pages, key, value, _slots(layout, tables[s], positions))
        heads = layout.kv_heads * case.group
        shape = sum(case.query_lens), heads, layout.head_dim
        query = normal(rng, layout.dtype, *shape, std=1 / case.magnitude)
        return {
            "query": _mostly_ones(query) if case.contents == "signs" else query,
            "pages": pages,
            "block_tables": tables,
            "seq_lens": torch.tensor(case.seq_lens, dtype=torch.int32),
            "query_lens": torch.tensor(case.query_lens, dtype=torch.int32),
            "sinks": normal(rng, torch.float32, heads, std=3.0) + 3,
        }

    def write(self, layout: Any, pages: Tensor, key: Tensor, value: Tensor, slots: Tensor) -> None:
        layout.write(pages, key, value, slots)

    def bind(self, kernel: Any, case: AttentionCase, inputs: Tensors, buffers: Buffers) -> Bound:
        options: dict[str, object] = {"scale": case.scale, "window": case.window}
        if not case.sinks:
            options["sinks"] = None
        return self.bind_with(kernel, case, inputs, buffers, **options)

    def case_of(self, spec: AttentionSpec, call: Arguments) -> AttentionCase:
        lengths, queries = (tuple(call[name].tolist()) for name in ("seq_lens", "query_lens"))
        group = call["query"].shape[1] // spec.layout.kv_heads
        options = group, call["window"], call["sinks"] is not None
        return AttentionCase(spec.layout, lengths, queries, *options, softmax_scale=call["scale"])

    def in_use(self, case: AttentionCase, indices: Tensor) -> Tensor:
        spans = zip(case.seq_lens, case.query_lens, strict=True)
        seen = (case.seen(*span) // case.layout.block_size for span in spans)
        return torch.stack([mask_of(indices.shape[1], blocks) for blocks in seen])

    def expected(self, case: AttentionCase, inputs: Tensors) -> dict[str, Expected]:
        layout, query = case.layout, torch.cat([inputs[n] for n in self.per_token], -1).double()
        exact, error = torch.zeros(2, *query.shape[:2], layout.value_dim, dtype=torch.float64)
        sinks = inputs["sinks"].double() if case.sinks else torch.full(query.shape[1:2], -torch.inf)
        for s, length, rows in _sequences(case):
            positions = case.seen(length, rows.stop - rows.start)
            cached = layout.read(
                inputs["pages"], _slots(layout, inputs["block_tables"][s], positions)
            )
            key, value = (t.double().repeat_interleave(case.group, dim=1) for t in cached)
            oldest = length - len(positions)
            reach = min(len(positions), (case.window or length) + _QUERIES_AT_ONCE)
            step = max(1, min(_QUERIES_AT_ONCE, _SCORES_AT_ONCE // (reach * query.shape[1])))
            for start in range(rows.start, rows.stop, step):
                piece = slice(start, min(rows.stop, start + step))
                end, count = length - (rows.stop - piece.stop), piece.stop - start
                own = slice(case.first_seen(end, count) - oldest, end - oldest)
                age = torch.arange(end - count, end)[:, None, None] - positions[own]
                visible = (age >= 0) & (age < (case.window or length))
                exact[piece], error[piece] = _attend(
                    query[piece] * case.scale, key[own], value[own], visible, sinks.double(), layout
                )
        return {"out": rounded_once(exact, layout.dtype, error)}

    def parts(self, case: AttentionCase, inputs: Tensors) -> Iterator[tuple[Tensors, slice]]:
        """The last sequences, each alone, with a prefill cut into chunks that end in a decode."""
        for s, length, rows in list(_sequences(case))[-_SEQUENCES_APART:]:
            cuts = {rows.start, (2 * rows.start + rows.stop) // 3, rows.stop - 1, rows.stop}
            for start, stop in pairwise(sorted(cuts)):
                chunk = {
                    **{name: inputs[name][start:stop] for name in self.per_token},
                    "block_tables": inputs["block_tables"][s : s + 1],
                    "seq_lens": torch.tensor([length - (rows.stop - stop)], dtype=torch.int32),
                    "query_lens": torch.tensor([stop - start], dtype=torch.int32),
                }
                yield {**inputs, **chunk}, slice(start, stop)


def _shapes(layout: KvLayout) -> Iterator[AttentionCase]:
    case = partial(AttentionCase, layout)
    yield case(())
    yield case((0, 20, 9), (0, 0, 2))
    yield case(tuple(around(_STRIP, _SEGMENT)), strided=True)
    for length in (*around(_SEGMENT)[1:], 3 * _SEGMENT + 5):  # a lone decode is split
        yield case((length,), sinks=length % 2 == 1)
    tiles = tuple(around(_TILE_ROWS, _ITEM_ROWS))
    yield case(tiles, tiles, group=1)
    yield case((270, 1, 530, 40), (30, 1, 1, 40), sinks=True, strided=True)
    for window in (*around(_STRIP), _SEGMENT + 1, 10**6):
        yield case((275, 600, 20), (25, 1, 20), window=window, sinks=window == _STRIP)
    for group in (3, 7, _ITEM_ROWS + 1):
        yield case((300, 9), (1, 5), group=group)
    for scores in ("peaked", "offset", "equal"):
        yield case((520, 262), (1, 12), sinks=scores == "peaked", scores=scores)
    yield case((40,), (40,), group=8, window=10, sinks=True, scores="offset")


def _contents(layout: KvLayout) -> Iterator[AttentionCase]:
    yield AttentionCase(layout, (45, 9), (1, 9), contents="huge")
    yield AttentionCase(layout, (45, 9), (1, 9), contents="flat")
    yield AttentionCase(layout, (20, 35, 18), contents="nan")


def _two_segments(layout: KvLayout) -> AttentionCase:
    window = 270 if layout.head_dim % 3 == 0 else None
    return AttentionCase(layout, (290, 261), (1, 11), window=window, strided=True)


def _vectors(case: AttentionCase, rng: torch.Generator, seq: int, tokens: int) -> Tensor:
    """A sequence's keys and values."""
    layout = case.layout
    both = normal(rng, layout.dtype, 2, tokens, layout.kv_heads, layout.head_dim)
    if case.scores == "offset":
        both[0] += 30
    if case.contents == "huge":
        both *= case.magnitude
    if case.contents == "flat":
        both[:, 0::3] = 0
        both[:, 1::3] = both[:, 1::3, :, :1].clone()
    if case.contents == "nan" and seq < len(both):
        both[seq, tokens // 2, 0, -1] = torch.nan
    return _mostly_ones(both) if case.contents == "signs" else both


def _mostly_ones(x: Tensor) -> Tensor:
    return (x + 2.2).sign()


def _sequences(case: AttentionCase) -> Iterator[tuple[int, int, slice]]:
    """Each sequence that has queries: its index, its length and its rows of the query."""
    start = 0
    for s, (length, queries) in enumerate(zip(case.seq_lens, case.query_lens, strict=True)):
        if queries:
            yield s, length, slice(start, start + queries)
        start += queries


def _slots(layout: KvLayout, table: Tensor, positions: Tensor) -> Tensor:
    size = layout.block_size
    return table[positions // size].long() * size + positions % size


def _attend(
    query: Tensor, key: Tensor, value: Tensor, visible: Tensor, sinks: Tensor, layout: KvLayout
) -> tuple[Tensor, Tensor]:
    """One sequence's exact output, and what a kernel may lose before it rounds that."""
    scores = _dot(query, key)
    masked = scores.masked_fill(~visible, -torch.inf)
    peak = torch.maximum(masked.amax(-1, keepdim=True), sinks[:, None])
    terms = (masked - peak).exp()
    p = terms / (terms.sum(-1, keepdim=True) + (sinks[:, None] - peak).exp())
    out = _mix(p, value)

    relative = _score_error(query, key, scores, layout.key)
    slip = (p * (relative + U32 * ((scores - peak).abs() + 4))).square()
    moved = _mix(slip, value.square()) - 2 * out * _mix(slip, value)
    moved += out.square() * slip.sum(-1, keepdim=True)
    squares, total = _mix(p.square(), value.square()), out
    if isinstance(layout.value, Uniform):
        above = value - value.amin(-1, keepdim=True)
        squares, total = squares + _mix(p.square(), above.square()), out.hypot(_mix(p, above))
    error = moved.clamp(min=0).sqrt() + roundoff(layout.dtype) * squares.sqrt()
    if layout.value.integral:
        levels = 2**layout.value.bits - 1
        step = (value.amax(-1) - value.amin(-1)).T / levels
        word = (p * step).amax(-1, keepdim=True) / _HIGHEST_WORD
        codes = visible.sum(-1, keepdim=True) * levels**2 / 4  # the sum of their squares, at most
        error += _EVEN_ERROR * word * codes.sqrt()
    error += _mix(p * (p < _FLUSHED_WEIGHT), value.abs())
    return out, error + sum_error(visible.sum(-1, keepdim=True) + 2, squares, total)


def _score_error(query: Tensor, key: Tensor, scores: Tensor, codec: Codec) -> Tensor:
    dim = query.shape[-1]
    if isinstance(codec, Rotated):
        query, key = query @ rotation(dim), key @ rotation(dim)
        turning = sum_error(dim + 1, 2 * query.square().mean(-1, keepdim=True), query)
        summing = sum_error(dim + 2, _dot(query.square(), key.square()), scores)
        error = summing.hypot(_dot(turning.square(), key.square()).sqrt())
    else:
        scalings = 3 if isinstance(codec, Fp8) else 1
        error = sum_error(dim + scalings, _dot(query.square(), key.square()), scores)
    if not codec.integral:
        return error
    word = query.abs().amax(-1, keepdim=True) / min(_HIGHEST_WORD, _HIGHEST_SUM // (255 * dim))
    return error.hypot(_EVEN_ERROR * word * key.norm(dim=-1).T)


RECORD = AttentionRecord()
