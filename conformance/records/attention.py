"""Paged attention.

The oracle attends to what `KvLayout.read` gives, so a lossy format's own error is not the kernel's.
Every slot that no query sees is NaN, and every such entry of a block table is out of range.

Budget: a softmax weight p has a relative error of its score's `sum_error`, plus U32 |score - peak|
for the subtraction, plus 4 U32 for exp. That moves the output by p (value - output) times as much.
A kernel may also round p to the dtype, as matrix units need. Both errors are independent between
positions, and add as a root sum of squares. To them come the `sum_error` of the weighted values,
which covers the total too, and one rounding of the result. Last, a weight near the bottom of fp32's
range may be flushed to zero, which shows only where a sink leaves all of them that small.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Literal

import torch
from torch import Tensor

from ...ops.interfaces import AttentionKernel, Bound
from ...reference.attention import AttentionSpec
from ...reference.kv_layout import KvLayout
from ..budget import U32, Expected, rounded_once, roundoff, sum_error
from ..buffers import Buffers
from ..layouts import layouts, poisoned_pages
from ..record import Case, Record, Tensors
from ..values import around, normal

_STRIP, _SEGMENT = 16, 256  # positions
_TILE_ROWS, _ITEM_ROWS = 6, 48  # a row is one head of one token
_FLUSHED_WEIGHT = 2.0**-125
_NO_BLOCK = 2**31 - 1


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

    @property
    def query_lens(self) -> tuple[int, ...]:
        return (1,) * len(self.lengths) if self.queries is None else self.queries

    @property
    def scale(self) -> float:
        factor = {"peaked": 40.0, "equal": 0.0}.get(self.scores, 1.0)
        return factor / math.sqrt(self.layout.head_dim)

    def seen(self, length: int, queries: int) -> Tensor:
        """The positions that any of a sequence's queries sees."""
        first = max(0, length - queries + 1 - self.window) if self.window else 0
        return torch.arange(first if queries else length, length)


class AttentionRecord(Record[AttentionCase]):
    op = "attention"

    def cases(self) -> Iterator[AttentionCase]:
        for layout in layouts(16, 2, 32):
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
        odd = (1, 1, 1), (5, 3, 7), (15, 1, 16), (17, 2, 33), (16, 1, 15), (16, 1, 17)
        for geometry in (*odd, (32, 2, 64), (48, 1, 80), (16, 1, 96), (512, 1, 128)):
            for layout in layouts(*geometry):
                limit = 270 if layout.head_dim % 3 == 0 else None
                yield AttentionCase(layout, (290, 261), (1, 11), window=limit, strided=True)

    def spec(self, case: AttentionCase) -> AttentionSpec:
        return AttentionSpec(case.layout)

    def inputs(self, case: AttentionCase, rng: torch.Generator) -> Tensors:
        layout, seqs = case.layout, len(case.lengths)
        width = max(case.lengths, default=0) // layout.block_size + 1
        blocks = torch.randperm(seqs * width, generator=rng).view(seqs, width)
        tables = torch.full((seqs, width), _NO_BLOCK, dtype=torch.int32)
        pages = poisoned_pages(layout, max(1, seqs * width))
        for s, (length, queries) in enumerate(zip(case.lengths, case.query_lens, strict=True)):
            positions = case.seen(length, queries)
            used = (positions // layout.block_size).unique()
            tables[s, used] = blocks[s, used].int()
            shape = len(positions), layout.kv_heads, layout.head_dim
            key, value = normal(rng, layout.dtype, 2, *shape)
            if case.scores == "offset":
                key = key + 30
            layout.write(pages, key, value, _slots(layout, tables[s], positions))
        heads = layout.kv_heads * case.group
        return {
            "query": normal(rng, layout.dtype, sum(case.query_lens), heads, layout.head_dim),
            "pages": pages,
            "block_tables": tables,
            "seq_lens": torch.tensor(case.lengths, dtype=torch.int32),
            "query_lens": torch.tensor(case.query_lens, dtype=torch.int32),
            "sinks": normal(rng, torch.float32, heads, std=3.0) + 3,
        }

    def bind(
        self, kernel: AttentionKernel, case: AttentionCase, inputs: Tensors, buffers: Buffers
    ) -> Bound:
        query = buffers.input("query", inputs["query"], rows=True)
        pages, tables, seq_lens, query_lens, sinks = (
            buffers.input(name, inputs[name])
            for name in ("pages", "block_tables", "seq_lens", "query_lens", "sinks")
        )
        out = buffers.output("out", query.shape, query.dtype, rows=True)
        options = case.scale, case.window, sinks if case.sinks else None
        return kernel.bind(query, pages, tables, seq_lens, query_lens, out, *options)

    def expected(self, case: AttentionCase, inputs: Tensors) -> dict[str, Expected]:
        layout, query = case.layout, inputs["query"].double()
        exact, error = torch.zeros(2, *query.shape, dtype=torch.float64)
        sinks = inputs["sinks"].double() if case.sinks else torch.full(query.shape[1:2], -torch.inf)
        for s, length, rows in _sequences(case):
            positions = case.seen(length, rows.stop - rows.start)
            cached = layout.read(
                inputs["pages"], _slots(layout, inputs["block_tables"][s], positions)
            )
            key, value = (t.double().repeat_interleave(case.group, dim=1) for t in cached)
            age = torch.arange(length - (rows.stop - rows.start), length)[:, None] - positions
            visible = (age >= 0) & (age < (case.window or length))
            exact[rows], error[rows] = _attend(
                query[rows] * case.scale, key, value, visible[:, None], sinks.double(), layout.dtype
            )
        return {"out": rounded_once(exact, layout.dtype, error)}

    def parts(self, case: AttentionCase, inputs: Tensors) -> Iterator[tuple[Tensors, slice]]:
        """Each sequence alone, with its prefill cut into chunks that end in a decode step."""
        for s, length, rows in _sequences(case):
            cuts = {rows.start, (2 * rows.start + rows.stop) // 3, rows.stop - 1, rows.stop}
            for start, stop in pairwise(sorted(cuts)):
                chunk = {
                    "query": inputs["query"][start:stop],
                    "block_tables": inputs["block_tables"][s : s + 1],
                    "seq_lens": torch.tensor([length - (rows.stop - stop)], dtype=torch.int32),
                    "query_lens": torch.tensor([stop - start], dtype=torch.int32),
                }
                yield {**inputs, **chunk}, slice(start, stop)


def _sequences(case: AttentionCase) -> Iterator[tuple[int, int, slice]]:
    """Each sequence that has queries: its index, its length and its rows of the query."""
    start = 0
    for s, (length, queries) in enumerate(zip(case.lengths, case.query_lens, strict=True)):
        if queries:
            yield s, length, slice(start, start + queries)
        start += queries


def _slots(layout: KvLayout, table: Tensor, positions: Tensor) -> Tensor:
    size = layout.block_size
    return table[positions // size].long() * size + positions % size


def _attend(
    query: Tensor, key: Tensor, value: Tensor, visible: Tensor, sinks: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """One sequence's exact output, and what a kernel may lose before it rounds that."""
    dot, mix = partial(torch.einsum, "qhd,khd->qhk"), partial(torch.einsum, "qhk,khd->qhd")
    scores = dot(query, key)
    masked = scores.masked_fill(~visible, -torch.inf)
    peak = torch.maximum(masked.amax(-1, keepdim=True), sinks[:, None])
    terms = (masked - peak).exp()
    p = terms / (terms.sum(-1, keepdim=True) + (sinks[:, None] - peak).exp())
    out = mix(p, value)

    relative = sum_error(query.shape[-1] + 1, dot(query.square(), key.square()), scores)
    slip = (p * (relative + U32 * ((scores - peak).abs() + 4))).square()
    moved = mix(slip, value.square()) - 2 * out * mix(slip, value)
    moved += out.square() * slip.sum(-1, keepdim=True)
    squares = mix(p.square(), value.square())
    error = moved.clamp(min=0).sqrt() + roundoff(dtype) * squares.sqrt()
    error += mix(p * (p < _FLUSHED_WEIGHT), value.abs())
    return out, error + sum_error(visible.sum(-1, keepdim=True) + 2, squares, out)


RECORD = AttentionRecord()
