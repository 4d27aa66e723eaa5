"""Attention over latent pages, with the oracle and the budget of `attention`."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...ops.op import Arguments, Bound
from ...reference.formats.latent_layout import LatentLayout
from ..harness import real_sizes as real
from ..harness.buffers import Buffers
from ..harness.record import Tensors
from .attention import AttentionCase, AttentionRecord
from .shared.layouts import latents
from .shared.values import around

_STRIP, _SEGMENT = 16, 256  # positions


@dataclass(frozen=True)
class LatentCase(AttentionCase):
    """Its `group` is all of its heads. It has no window and no sinks."""

    layout: LatentLayout  # type: ignore[assignment]


class LatentAttentionRecord(AttentionRecord):
    op = "latent_attention"
    per_token = ("query", "rope_query")

    def essential_cases(self) -> Iterator[AttentionCase]:
        yield LatentCase(latents(32, 16, 16)[0], (17 * 256 + 1,))

    def cases(self) -> Iterator[AttentionCase]:
        for layout in latents(32, 48, 16):
            case = partial(LatentCase, layout)
            yield case((0, 20, 9), (0, 0, 2))
            yield case((270, 1, 530, 40), (9, 1, 1, 40), group=5, strided=True)
            yield case((2 * _SEGMENT + 5,), group=20)  # a lone decode is split
            yield from (case((45, 9), (1, 9), contents=kind) for kind in ("huge", "flat"))
            yield case((20, 35, 18), contents="nan")
        case = partial(LatentCase, _usual())
        yield case(())
        yield case(tuple(around(_STRIP, _SEGMENT)), group=49)
        yield from (case((300, 30), (1, 12), scores=s) for s in ("peaked", "offset", "equal"))
        for sizes in ((1, 1, 2), (5, 7, 6), (17, 33, 15), (16, 24, 8), (64, 512, 64)):
            for layout in latents(*sizes)[::3]:
                yield LatentCase(layout, (50, 67), (1, 7), group=3, strided=True)

    def slow_cases(self) -> Iterator[AttentionCase]:
        return iter(())

    def large_cases(self) -> dict[str, AttentionCase]:
        return {
            "context": LatentCase(_usual(), (real.CONTEXT,)),
            "prefill": LatentCase(_usual(), (2100,), (1030,), group=1),
            "sequences": LatentCase(_usual(), (20, 3), repeats=-(-real.SEQUENCES // 2)),
            "heads": LatentCase(_usual(), (300, 9), (1, 5), group=real.HEADS),
            "head size": LatentCase(_usual(real.HEAD_DIM), (300, 9), (1, 5)),
        }

    def far_cases(self) -> dict[str, AttentionCase]:
        return {
            "block index": LatentCase(_usual(), (40, 9), (1, 3), far=True),
            "row offset": LatentCase(_usual(), (20, 9), (1, 3), spread=True),
        }

    def inputs(self, case: AttentionCase, rng: torch.Generator) -> Tensors:
        inputs = dict(super().inputs(case, rng))
        del inputs["sinks"]
        parts = inputs["query"].tensor_split([case.layout.value_dim], -1)
        return inputs | dict(zip(self.per_token, map(Tensor.contiguous, parts), strict=True))

    def write(self, layout: Any, pages: Tensor, key: Tensor, value: Tensor, slots: Tensor) -> None:
        """Where a case has NaN in a value, it goes in the part of the latent that is one."""
        layout.write(pages, key.masked_fill(value.flip(-1).isnan(), torch.nan)[:, 0], slots)

    def bind(self, kernel: Any, case: AttentionCase, inputs: Tensors, buffers: Buffers) -> Bound:
        return self.bind_with(kernel, case, inputs, buffers, scale=case.scale)

    def case_of(self, spec: Any, call: Arguments) -> AttentionCase:
        lengths, queries = (tuple(call[name].tolist()) for name in ("seq_lens", "query_lens"))
        heads = call["query"].shape[1]
        return LatentCase(spec.layout, lengths, queries, heads, softmax_scale=call["scale"])


def _usual(rank: int = 16) -> LatentLayout:
    return LatentLayout(16, rank, 16, torch.bfloat16)


RECORD = LatentAttentionRecord()
