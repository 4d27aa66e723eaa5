"""LFM2's mixer: a causal convolution of a few taps on each channel, between two gates."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import torch

from ...ops.op import Bound
from ...reference.ops.short_conv import ShortConvSpec
from ..cache.states import RecurrentState
from .block import Block, Own, Scratch, Step
from .param import COLUMNS, ROWS, Param, matrix, rows_of, vector
from .parts import Part, Projection, Values, Weightless
from .split import Split


@dataclass(frozen=True, kw_only=True)
class ShortConv(Block):
    #: The module that its tensors' names start with.
    at: str
    taps: int
    bias: bool = False
    #: This rank's channels, if not all.
    share: range | None = None

    def parts(self, dtype: torch.dtype) -> dict[str, Part]:
        at, hidden, share = self.at, self.hidden, self.share
        taps = vector(f"{at}.conv.weight", hidden, 1, self.taps).keeping(ROWS, share)
        out_bias = replace(vector(f"{at}.out_proj.bias", hidden), zeroed=bool(self.rank))
        parts: dict[str, Part] = {
            "project": Projection(
                self._thirds(matrix(f"{at}.in_proj.weight", 3 * hidden, hidden)),
                self._thirds(vector(f"{at}.in_proj.bias", 3 * hidden)) * self.bias,
            ),
            "conv": Weightless(ShortConvSpec(self._channels, self.taps, dtype)),
            "taps": Values(taps, transposed=True),
            "out": Projection([self._out_weight.keeping(COLUMNS, share)], [out_bias] * self.bias),
        }
        if self.bias:
            parts["bias"] = Values(vector(f"{at}.conv.bias", hidden).keeping(ROWS, share))
        return parts

    def scratch(self, dtype: torch.dtype) -> dict[str, Scratch]:
        return {
            "projected": Scratch((3, self._channels), dtype),
            "mixed": Scratch((self._channels,), dtype),
        }

    def state(self, dtype: torch.dtype) -> RecurrentState:
        """The last gated inputs."""
        return RecurrentState((self.taps - 1, self._channels))

    def shard(self, split: Split) -> Self:
        share = split.columns(f"channels of layer {self.layer}", self._out_weight)
        return replace(self, rank=split.rank, share=share)

    def bind(self, own: Own, s: Step) -> Iterator[Bound]:
        in_gate, out_gate, x = own.projected.unbind(1)
        weights = own.taps, own.bias if self.bias else None
        state = own.memory, own.tables[:, 0], own.slots, s.query_lens
        yield from own.project.bind(s.normed, own.projected.flatten(1))
        yield own.conv.bind(x, in_gate, out_gate, *weights, *state, own.mixed)
        yield from own.out.bind(own.mixed, s.output)

    def _thirds(self, fused: Param) -> list[Param]:
        spans = (range(third * self.hidden, (third + 1) * self.hidden) for third in range(3))
        return [rows_of(fused, span).keeping(ROWS, self.share) for span in spans]

    @property
    def _channels(self) -> int:
        return len(self.share) if self.share else self.hidden

    @property
    def _out_weight(self) -> Param:
        return matrix(f"{self.at}.out_proj.weight", self.hidden, self.hidden)
