"""The linear attention of Qwen3.5 and Qwen3-Next: a convolution, then the gated delta rule."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import torch

from ...ops.op import Bound
from ...reference.ops.delta_rule import DeltaRuleSpec
from ...reference.ops.short_conv import ShortConvSpec
from ..cache.states import RecurrentState
from .block import Block, Own, Scratch, Step
from .param import COLUMNS, Param, matrix, rows_of_groups, vector
from .parts import Part, Projection, Values, Weightless
from .split import Split, dealt


@dataclass(frozen=True, kw_only=True)
class DeltaRule(Block):
    """Its features are named by letter: q, k and v are convolved, and z, b and a are gates."""

    #: The module that its tensors' names start with.
    at: str
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int
    eps: float
    #: Whether it has two input projections whose rows go key head by key head, and not four.
    interleaved: bool = False
    #: This rank's key heads, if not all.
    share: range | None = None

    def __post_init__(self) -> None:
        self._spec(self.key_heads, self.value_heads, torch.float32)  # refuses impossible sizes

    def parts(self, dtype: torch.dtype) -> dict[str, Part]:
        at, heads, width = self.at, self._heads, self._widths["v"]
        names = ("qkvz", "ba") if self.interleaved else ("qkv", "z", "b", "a")
        taps = vector(f"{at}.conv1d.weight", self.key_heads * self._width("qkv"), 1, self.taps)
        columns = self.share and range(heads.start * width, heads.stop * width)
        return {
            "project": Projection([self._in_weight(features) for features in names]),
            "conv": Weightless(ShortConvSpec(self._channels, self.taps, dtype, silu=True)),
            "taps": Values(self._own_rows(taps, "qkv"), transposed=True),
            "rule": Weightless(self._spec(len(heads), self._matrices[0], dtype)),
            "a_log": Values(self._own_rows(vector(f"{at}.A_log", self.value_heads), "a")),
            "dt_bias": Values(self._own_rows(vector(f"{at}.dt_bias", self.value_heads), "a")),
            "gain": Values(vector(f"{at}.norm.weight", self.value_dim)),
            "out": Projection([self._out_weight.keeping(COLUMNS, columns)]),
        }

    def scratch(self, dtype: torch.dtype) -> dict[str, Scratch]:
        return {
            "projected": Scratch((sum(self._sizes("qkvzba")),), dtype),
            "convolved": Scratch((self._channels,), dtype),
            "mixed": Scratch((self._matrices[0], self.value_dim), dtype),
        }

    def state(self, dtype: torch.dtype) -> RecurrentState:
        """Each value head's matrix, and then the convolution's last inputs."""
        matrices, history = math.prod(self._matrices), (self.taps - 1) * self._channels
        return RecurrentState((matrices + history,), flops_a_token=6 * matrices)

    def shard(self, split: Split) -> Self:
        """By key heads, each with its value heads."""
        columns = split.uncut(self._out_weight)
        unit = columns // math.gcd(columns, self._widths["v"])
        shares = dealt("linear attention key heads", range(self.key_heads), unit, split.ranks)
        return replace(self, rank=split.rank, share=shares[split.rank])

    def bind(self, own: Own, s: Step) -> Iterator[Bound]:
        x, z, b, a = own.projected.split([self._channels, *self._sizes("zba")], 1)
        q, k, v = own.convolved.split(self._sizes("qkv"), 1)
        q, k = (t.unflatten(1, (-1, self.key_dim)) for t in (q, k))
        v, z = (t.unflatten(1, (-1, self.value_dim)) for t in (v, z))
        matrices, history = own.memory.tensor_split([math.prod(self._matrices)], 1)
        matrices = matrices.unflatten(1, self._matrices)
        history = history.unflatten(1, (self.taps - 1, self._channels))
        indices = own.tables[:, 0], own.slots, s.query_lens
        weights = own.a_log, own.dt_bias, own.gain
        yield from own.project.bind(s.normed, own.projected)
        yield own.conv.bind(x, None, None, own.taps, None, history, *indices, own.convolved)
        yield own.rule.bind(q, k, v, a, b, z, *weights, matrices, *indices, own.mixed)
        yield from own.out.bind(own.mixed.flatten(1), s.output)

    def _spec(self, key_heads: int, value_heads: int, dtype: torch.dtype) -> DeltaRuleSpec:
        return DeltaRuleSpec(key_heads, value_heads, self.key_dim, self.value_dim, self.eps, dtype)

    def _in_weight(self, features: str) -> Param:
        rows = self.key_heads * self._width(features)
        weight = matrix(f"{self.at}.in_proj_{features}.weight", rows, self.hidden)
        if set(features) <= set("ba"):  # they are few, and an error in them stays in the state
            weight = replace(weight, precision="int8")
        return self._own_rows(weight, features, self.interleaved)

    def _own_rows(self, param: Param, features: str, interleaved: bool = False) -> Param:
        return rows_of_groups(param, list(map(self._width, features)), self._heads, interleaved)

    def _width(self, features: str) -> int:
        return sum(self._widths[feature] for feature in features)

    def _sizes(self, features: str) -> list[int]:
        """Of each, on this rank."""
        return [len(self._heads) * self._widths[feature] for feature in features]

    @property
    def _widths(self) -> dict[str, int]:
        """How much of each feature belongs to one key head."""
        group = self.value_heads // self.key_heads
        keys, values = self.key_dim, group * self.value_dim
        return {"q": keys, "k": keys, "v": values, "z": values, "b": group, "a": group}

    @property
    def _heads(self) -> range:
        return self.share or range(self.key_heads)

    @property
    def _channels(self) -> int:
        return sum(self._sizes("qkv"))

    @property
    def _matrices(self) -> tuple[int, int, int]:
        return len(self._heads) * self._widths["a"], self.key_dim, self.value_dim

    @property
    def _out_weight(self) -> Param:
        return matrix(f"{self.at}.out_proj.weight", self.hidden, self.value_heads * self.value_dim)
