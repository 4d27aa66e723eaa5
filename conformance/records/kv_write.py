"""The KV write.

The whole pool must have the bytes that `KvLayout.write` leaves, so a slot that was not named must
be as it was. Within a written slot there are three freedoms:

- An fp8 code or a parameter that is NaN may be any NaN, and a parameter that is zero either zero.
- The reference rotates keys in fp64, and a kernel may do so in fp32. A rotated coordinate, over the
  vector's RMS, is a sum whose terms have squares that add up to at most 2. So it errs by that
  `sum_error`, and by the RMS's relative error. If that reaches across the boundary between two
  centroids, either code is right.
- A rotated key's factor is judged by the codes that the kernel chose. It is a ratio of two RMSs,
  and may be the bf16 nearest to anything within their errors.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...ops.op import Arguments, Bound
from ...reference.formats.kv_codecs import Codec, Fp8, Rotated, pack_bits, reinterpret, unpack_bits
from ...reference.formats.kv_layout import KvLayout
from ...reference.formats.turboquant import centroids, rotation
from ...reference.ops.attention import KvSpec
from ..harness import real_sizes as real
from ..harness.budget import U32, Expected, sum_error
from ..harness.buffers import Buffers
from ..harness.record import Case, Tensors
from .shared.layouts import (
    CacheRecord,
    Geometry,
    awkward_vectors,
    plain,
    poisoned_pages,
    quantized,
    usual,
)
from .shared.values import around, normal

_ODD: tuple[Geometry, ...] = (1, 1, 1), (5, 3, 7), (15, 1, 17), (17, 2, 15)
_WIDE: tuple[Geometry, ...] = (32, 2, 80), (48, 1, 96), (16, 2, 128), (16, 1, 256)


@dataclass(frozen=True)
class KvWriteCase(Case):
    layout: KvLayout
    tokens: int
    #: Whether every third slot is -1.
    skips: bool = False
    extreme: bool = False
    #: Whether tokens fill whole blocks in order, as a prefill's do, after three that end a block.
    runs: bool = False
    #: Whether its pages lie far into a large pool, so that block ids, slots and offsets are large.
    far: bool = False

    @property
    def value_is_strided(self) -> bool:
        """Not always, since its stride may differ from the key's."""
        return self.tokens > 20 or self.spread


class KvWriteRecord(CacheRecord[KvWriteCase]):
    op = "kv_write"

    def cases(self) -> Iterator[KvWriteCase]:
        for layout in plain(16, 4, 64):
            yield from _sizes(layout)
        for layout in (*plain(16, 4, 64), *quantized(16, 4, 64)):
            yield KvWriteCase(layout, 32, extreme=True)
        for layout in quantized(16, 4, 64, torch.bfloat16, scaled=False):
            yield KvWriteCase(layout, 70, extreme=True, runs=True)
        for geometry in (*_ODD, *_WIDE):
            for layout in (*plain(*geometry), *quantized(*geometry, torch.bfloat16)):
                yield KvWriteCase(layout, 50, skips=True, extreme=True, strided=True)
        for geometry in _WIDE:
            for layout in (*plain(*geometry), *quantized(*geometry, torch.float16)):
                yield KvWriteCase(layout, 101, runs=True)

    def slow_cases(self) -> Iterator[KvWriteCase]:
        for layout in quantized(16, 4, 64):
            yield from _sizes(layout)
        for geometry in (*_ODD, *_WIDE, (8, 5, 40), (512, 1, 72)):
            for layout in quantized(*geometry):
                yield KvWriteCase(layout, 600, extreme=True, runs=True)

    def large_cases(self) -> dict[str, KvWriteCase]:
        return {
            "tokens": KvWriteCase(usual(head_dim=16), real.TOKENS, runs=True),
            "heads": KvWriteCase(usual(kv_heads=real.HEADS), 21),
            "head size": KvWriteCase(usual(head_dim=real.HEAD_DIM), 21),
            "block size": KvWriteCase(usual(real.BLOCK_SIZE), 70),
        }

    def far_cases(self) -> dict[str, KvWriteCase]:
        return {
            "slot index": KvWriteCase(usual(), 21, skips=True, far=True),
            "row offset": KvWriteCase(usual(), 3, spread=True),
        }

    def inputs(self, case: KvWriteCase, rng: torch.Generator) -> Tensors:
        layout, size = case.layout, case.layout.block_size
        blocks = case.tokens // size + 2
        if case.runs:
            order = torch.randperm(blocks, generator=rng)[:, None] * size + torch.arange(size)
            slots = order.flatten()[-3 % size :][: case.tokens]
        else:
            slots = torch.randperm(blocks * size - 1, generator=rng)[: case.tokens]
            slots[-1:] = blocks * size - 1
        if case.skips:
            slots[::3] = -1
        if case.extreme:
            key, value = (awkward_vectors(rng, layout, case.tokens) for _ in range(2))
        else:
            key, value = normal(rng, layout.dtype, 2, case.tokens, layout.kv_heads, layout.head_dim)
        return {"key": key, "value": value, "slots": slots, "pages": poisoned_pages(layout, blocks)}

    def bind(self, kernel: Any, case: KvWriteCase, inputs: Tensors, buffers: Buffers) -> Bound:
        value = buffers.input("value", inputs["value"], rows=case.value_is_strided)
        return self.bind_with(kernel, case, inputs, buffers, value=value)

    def case_of(self, spec: KvSpec, call: Arguments) -> KvWriteCase:
        return KvWriteCase(spec.layout, len(call["slots"]))

    def expected(self, case: KvWriteCase, inputs: Tensors) -> dict[str, Expected]:
        pages, key, slots = inputs["pages"].clone(), inputs["key"], inputs["slots"]
        case.layout.write(pages, key, inputs["value"], slots)
        used = slots >= 0
        return {"pages": _Pages(pages, layout=case.layout, key=key[used], slots=slots[used])}


def _sizes(layout: KvLayout) -> Iterator[KvWriteCase]:
    for tokens in (0, *around(16, 32), 70):  # the last is enough to be shared between threads
        yield KvWriteCase(layout, tokens, strided=tokens % 2 == 1)
    yield KvWriteCase(layout, 1, skips=True)
    yield KvWriteCase(layout, 40, skips=True)


@dataclass(frozen=True, kw_only=True)
class _Pages(Expected):
    """The reference's pages, which take on whatever a kernel was free to choose."""

    layout: KvLayout
    key: Tensor
    slots: Tensor

    def used(self, actual: Tensor) -> Tensor:
        layout, pages = self.layout, self.value.clone()
        where = self.slots // layout.block_size, self.slots % layout.block_size
        key, value, parameters = (field[where].flatten(-2) for field in layout.fields(pages))
        its_key, its_value, its_bytes = (f[where].flatten(-2) for f in layout.fields(actual))
        key = with_its_nans(layout.key, key, its_key)
        value = with_its_nans(layout.value, value, its_value)
        if layout.key.parameters + layout.value.parameters:
            ours, its = (reinterpret(p, torch.bfloat16) for p in (parameters, its_bytes))
            if isinstance(layout.key, Rotated):
                key = _with_its_near_ties(layout.key, self.key.double(), key, its_key)
                ours[..., 0] = _nearest_factor(layout.key, self.key.double(), key, its[..., 0])
            alike = (ours == its) | (ours.isnan() & its.isnan())
            parameters = its_bytes.where(alike.repeat_interleave(2, -1), ours.view(torch.uint8))
        for field, data in zip(layout.fields(pages), (key, value, parameters), strict=True):
            field[where] = data.unflatten(-1, field.shape[-2:])
        return Expected(pages).used(actual)


def with_its_nans(codec: Codec, ours: Tensor, its: Tensor) -> Tensor:
    if not isinstance(codec, Fp8):
        return ours
    return its.where(ours.view(codec.dtype).isnan() & its.view(codec.dtype).isnan(), ours)


def _with_its_near_ties(codec: Rotated, key: Tensor, ours: Tensor, its: Tensor) -> Tensor:
    dim, levels = key.shape[-1], centroids(codec.bits).double()
    unit = key @ rotation(dim) / _rms(key)[..., None]
    slack = sum_error(dim + 2, torch.tensor(2.0), unit) + _rms_error(dim) * unit.abs()
    code, its_code = (unpack_bits(packed, codec.bits, dim) for packed in (ours, its))
    boundary = (levels[code] + levels[its_code]) / 2
    near = ((code - its_code).abs() == 1) & ((unit - boundary).abs() <= slack)
    return pack_bits(its_code.where(near, code), codec.bits)


def _nearest_factor(codec: Rotated, key: Tensor, packed: Tensor, its: Tensor) -> Tensor:
    """Of the factors that are right for these codes, the nearest to the kernel's."""
    dim, rms = key.shape[-1], _rms(key)
    coded = centroids(codec.bits).double()[unpack_bits(packed, codec.bits, dim)]
    exact = (rms / _rms(coded)).where(rms.isfinite(), torch.nan)
    low, high = (
        (exact * (1 + sign * 2 * _rms_error(dim))).clamp(max=torch.finfo(its.dtype).max).to(its)
        for sign in (-1, 1)
    )
    return its.nan_to_num(0).clamp(low, high)


def _rms(x: Tensor) -> Tensor:
    return x.square().mean(-1).sqrt()


def _rms_error(dim: int) -> float:
    """Relative: half the `sum_error` of positive terms, and the divisions and the root."""
    return U32 * (math.sqrt(2 * dim) + 4)


RECORD = KvWriteRecord()
