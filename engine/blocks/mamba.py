"""Mamba-2: a convolution, then the selective scan and its gated norm."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from ...ops.op import Bound
from ...reference.ops.selective_scan import SelectiveScanSpec
from ...reference.ops.short_conv import ShortConvSpec
from ..cache.states import RecurrentState
from .block import Block, Own, Scratch, Step
from .param import matrix, rows_of, vector
from .parts import Part, Projection, Values, Weightless


@dataclass(frozen=True, kw_only=True)
class Mamba(Block):
    """Its norm spans heads, so every rank computes all of it."""

    #: The module that its tensors' names start with.
    at: str
    heads: int
    head_dim: int
    #: Of heads that share B, C and a norm.
    groups: int
    state_dim: int
    taps: int
    eps: float
    step_limits: tuple[float, float] = (0.0, math.inf)
    conv_bias: bool = True
    #: Of both projections.
    bias: bool = False

    def __post_init__(self) -> None:
        self._spec(torch.float32)  # refuses impossible sizes and limits

    def parts(self, dtype: torch.dtype) -> dict[str, Part]:
        at, rows = self.at, range(self._projected)
        spans = rows[: -self.heads], rows[-self.heads :]
        fused = matrix(f"{at}.in_proj.weight", len(rows), self.hidden)
        features, steps = (rows_of(fused, span) for span in spans)
        biases = [rows_of(vector(f"{at}.in_proj.bias", len(rows)), span) for span in spans]
        taps = vector(f"{at}.conv1d.weight", self._channels, 1, self.taps)
        parts: dict[str, Part] = {
            # The steps' rows are few, and an error in them stays in the state.
            "project": Projection([features, replace(steps, precision="int8")], biases * self.bias),
            "conv": Weightless(ShortConvSpec(self._channels, self.taps, dtype, silu=True)),
            "taps": Values(taps, transposed=True),
            "scan": Weightless(self._spec(dtype), scratch_a_token=4 * self._width),
            "a_log": Values(vector(f"{at}.A_log", self.heads)),
            "dt_bias": Values(vector(f"{at}.dt_bias", self.heads)),
            "d": Values(vector(f"{at}.D", self.heads)),
            "gain": Values(vector(f"{at}.norm.weight", self._width)),
            "out": Projection(
                [matrix(f"{at}.out_proj.weight", self.hidden, self._width)],
                [vector(f"{at}.out_proj.bias", self.hidden)] * self.bias,
            ),
        }
        if self.conv_bias:
            parts["conv_bias"] = Values(vector(f"{at}.conv1d.bias", self._channels))
        return parts

    def scratch(self, dtype: torch.dtype) -> dict[str, Scratch]:
        return {
            "projected": Scratch((self._projected,), dtype),
            "convolved": Scratch((self._channels,), dtype),
            "mixed": Scratch((self.heads, self.head_dim), dtype),
        }

    def state(self, dtype: torch.dtype) -> RecurrentState:
        """Each head's matrix, and then the convolution's last inputs."""
        return RecurrentState((self._width * self.state_dim + (self.taps - 1) * self._channels,))

    def bind(self, own: Own, s: Step) -> Iterator[Bound]:
        z, xbc, dt = own.projected.split([self._width, self._channels, self.heads], 1)
        x, bc = own.convolved.tensor_split([self._width], 1)
        b, c = bc.unflatten(1, (2, self.groups, self.state_dim)).unbind(1)
        x, z, gain = (t.unflatten(-1, (self.heads, self.head_dim)) for t in (x, z, own.gain))
        matrices, history = own.memory.tensor_split([self._width * self.state_dim], 1)
        matrices = matrices.unflatten(1, (self.heads, self.state_dim, self.head_dim))
        history = history.unflatten(1, (self.taps - 1, self._channels))
        indices = own.tables[:, 0], own.slots, s.query_lens
        taps = own.taps, own.conv_bias if self.conv_bias else None
        weights = own.a_log, own.dt_bias, own.d, gain
        yield from own.project.bind(s.normed, own.projected)
        yield own.conv.bind(xbc, None, None, *taps, history, *indices, own.convolved)
        yield own.scan.bind(x, b, c, dt, z, *weights, matrices, *indices, own.mixed)
        yield from own.out.bind(own.mixed.flatten(1), s.output)

    def _spec(self, dtype: torch.dtype) -> SelectiveScanSpec:
        least, most = self.step_limits
        sizes = self.heads, self.head_dim, self.groups, self.state_dim
        return SelectiveScanSpec(*sizes, self.eps, dtype, least, None if most == math.inf else most)

    @property
    def _width(self) -> int:
        return self.heads * self.head_dim

    @property
    def _channels(self) -> int:
        """Those of x, B and C, which are convolved."""
        return self._width + 2 * self.groups * self.state_dim

    @property
    def _projected(self) -> int:
        """Those of z, the channels and dt."""
        return self._width + self._channels + self.heads
