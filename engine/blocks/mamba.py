"""Mamba-2: a convolution, then the selective scan and its gated norm."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import torch

from ...ops.op import Bound
from ...reference.ops.selective_scan import SelectiveScanSpec
from ...reference.ops.short_conv import ShortConvSpec
from ..cache.states import RecurrentState
from .block import Block, Own, Scratch, Step
from .param import COLUMNS, Param, matrix, rows_of, rows_of_groups, vector
from .parts import Part, Projection, Values, Weightless
from .split import Split, dealt


@dataclass(frozen=True, kw_only=True)
class Mamba(Block):
    """Its features are named by letter: x, b and c are convolved, z is a gate, and t the steps."""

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
    #: This rank's groups, if not all.
    share: range | None = None

    def __post_init__(self) -> None:
        self._spec(self.heads, self.groups, torch.float32)  # refuses impossible sizes and limits

    def parts(self, dtype: torch.dtype) -> dict[str, Part]:
        at, heads, (channels, width) = self.at, self._size("t"), map(self._size, ("xbc", "x"))
        rows = range(self.groups * self._width("zxbct"))
        spans = {"zxbc": rows[: -self.heads], "t": rows[-self.heads :]}
        weight = matrix(f"{at}.in_proj.weight", len(rows), self.hidden)
        (features, steps), biases = (
            [self._own_rows(rows_of(fused, span), name) for name, span in spans.items()]
            for fused in (weight, vector(f"{at}.in_proj.bias", len(rows)))
        )
        taps = self._vector("conv1d.weight", "xbc", 1, self.taps)
        size, groups = self._width("x"), self._groups
        columns = self.share and range(groups.start * size, groups.stop * size)
        out_bias = replace(vector(f"{at}.out_proj.bias", self.hidden), zeroed=bool(self.rank))
        parts: dict[str, Part] = {
            # The steps' rows are few, and an error in them stays in the state.
            "project": Projection([features, replace(steps, precision="int8")], biases * self.bias),
            "conv": Weightless(ShortConvSpec(channels, self.taps, dtype, silu=True)),
            "taps": Values(taps, transposed=True),
            "scan": Weightless(self._spec(heads, len(groups), dtype), scratch_a_token=4 * width),
            "a_log": Values(self._vector("A_log", "t")),
            "dt_bias": Values(self._vector("dt_bias", "t")),
            "d": Values(self._vector("D", "t")),
            "gain": Values(self._vector("norm.weight", "x")),
            "out": Projection([self._out_weight.keeping(COLUMNS, columns)], [out_bias] * self.bias),
        }
        if self.conv_bias:
            parts["conv_bias"] = Values(self._vector("conv1d.bias", "xbc"))
        return parts

    def scratch(self, dtype: torch.dtype) -> dict[str, Scratch]:
        return {
            "projected": Scratch((self._size("zxbct"),), dtype),
            "convolved": Scratch((self._size("xbc"),), dtype),
            "mixed": Scratch((self._size("t"), self.head_dim), dtype),
        }

    def state(self, dtype: torch.dtype) -> RecurrentState:
        """Each head's matrix, and then the convolution's last inputs."""
        matrices, history = self._size("x") * self.state_dim, (self.taps - 1) * self._size("xbc")
        return RecurrentState((matrices + history,), flops_a_token=4 * matrices)

    def shard(self, split: Split) -> Self:
        """By groups. A norm spans a group, so with too few every rank computes the whole block."""
        columns = split.uncut(self._out_weight)
        unit = columns // math.gcd(columns, self._width("x"))
        if self.groups < unit * split.ranks:
            return self
        shares = dealt("Mamba groups", range(self.groups), unit, split.ranks)
        return replace(self, rank=split.rank, share=shares[split.rank])

    def bind(self, own: Own, s: Step) -> Iterator[Bound]:
        width, channels, heads = map(self._size, ("x", "xbc", "t"))
        z, xbc, dt = own.projected.split([width, channels, heads], 1)
        x, bc = own.convolved.tensor_split([width], 1)
        b, c = bc.unflatten(1, (2, -1, self.state_dim)).unbind(1)
        x, z, gain = (t.unflatten(-1, (heads, self.head_dim)) for t in (x, z, own.gain))
        matrices, history = own.memory.tensor_split([width * self.state_dim], 1)
        matrices = matrices.unflatten(1, (heads, self.state_dim, self.head_dim))
        history = history.unflatten(1, (self.taps - 1, channels))
        indices = own.tables[:, 0], own.slots, s.query_lens
        taps = own.taps, own.conv_bias if self.conv_bias else None
        weights = own.a_log, own.dt_bias, own.d, gain
        yield from own.project.bind(s.normed, own.projected)
        yield own.conv.bind(xbc, None, None, *taps, history, *indices, own.convolved)
        yield own.scan.bind(x, b, c, dt, z, *weights, matrices, *indices, own.mixed)
        yield from own.out.bind(own.mixed.flatten(1), s.output)

    def _spec(self, heads: int, groups: int, dtype: torch.dtype) -> SelectiveScanSpec:
        least, most = self.step_limits
        sizes = heads, self.head_dim, groups, self.state_dim
        return SelectiveScanSpec(*sizes, self.eps, dtype, least, None if most == math.inf else most)

    def _vector(self, name: str, features: str, *rest: int) -> Param:
        whole = vector(f"{self.at}.{name}", self.groups * self._width(features), *rest)
        return self._own_rows(whole, features)

    def _own_rows(self, param: Param, features: str) -> Param:
        return rows_of_groups(param, list(map(self._width, features)), self._groups)

    def _width(self, features: str) -> int:
        """How much of them belongs to one group."""
        heads = self.heads // self.groups
        inner, state = heads * self.head_dim, self.state_dim
        return sum(
            {"z": inner, "x": inner, "b": state, "c": state, "t": heads}[f] for f in features
        )

    def _size(self, features: str) -> int:
        """On this rank."""
        return len(self._groups) * self._width(features)

    @property
    def _groups(self) -> range:
        return self.share or range(self.groups)

    @property
    def _out_weight(self) -> Param:
        return matrix(f"{self.at}.out_proj.weight", self.hidden, self.heads * self.head_dim)
