"""Grouped-query attention over a paged KV cache."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ...ops.op import Bound
from ...reference.formats.kv_formats import AUTO
from ...reference.formats.kv_layout import KvLayout
from ...reference.ops.gate import GateSpec
from ...reference.ops.rms_norm import RmsNormSpec
from ...reference.ops.rope import RopeSpec
from ...registry import UnsupportedError
from ..cache.retention import BLOCK_SIZE
from ..cache.states import KvState, State
from . import key_affine
from .block import Block, Own, Scratch, Step
from .param import COLUMNS, ROWS, Param, matrix, rows_of, vector
from .parts import Angles, BareNorm, Norm, Part, Projection, Values, Weightless
from .rotary import Rotary
from .split import Split, dealt


class QkNorm(NamedTuple):
    eps: float
    names: tuple[str, str] = "q_norm", "k_norm"
    #: Whether it is taken over all of a token's heads at once, and not over each.
    across_heads: bool = False
    offset: float = 0
    #: Whether each head's value has a norm too, with no weights.
    values: bool = False


@dataclass(frozen=True, kw_only=True)
class Attention(Block):
    #: The module that its tensors' names start with.
    at: str
    heads: int
    kv_heads: int
    head_dim: int
    rotary: Rotary
    #: Where the queries turn otherwise than the keys.
    query_rotary: Rotary | None = None
    #: Multiplies the scores.
    score_scale: float
    #: How many tokens a token sees, itself included; None is all before it.
    window: int | None = None
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: QkNorm | None = None
    #: The greatest magnitude of a query, key or value, after any norm.
    clip: float | None = None
    #: Whether each head has a learnt score that joins its softmax.
    sinks: bool = False
    #: Whether q_proj has a gate after each head's query, whose sigmoid scales that head's output.
    gated: bool = False
    #: Whether its values are k_proj's outputs, under their norm, and there is no v_proj.
    keys_as_values: bool = False
    #: The one module that holds q, k and v, where they are not q_proj, k_proj and v_proj.
    fused_name: str | None = None
    out_name: str = "o_proj"
    #: This rank's query heads and KV heads, if not all.
    share: tuple[range, range] | None = None

    def parts(self, dtype: torch.dtype) -> dict[str, Part]:
        heads = self._own_heads[0]
        out_bias = replace(vector(f"{self._out}.bias", self.hidden), zeroed=bool(self.rank))
        parts: dict[str, Part] = {
            "qkv": Projection(
                self._qkv(lambda module, rows: matrix(f"{module}.weight", rows, self.hidden)),
                self._qkv(lambda module, rows: vector(f"{module}.bias", rows)) * self.qkv_bias,
            ),
            "rope": Weightless(RopeSpec(self.head_dim, dtype)),
            "angles": Angles(self.rotary),
            "out": Projection(
                [self._out_weight.keeping(COLUMNS, self._features(heads))],
                [out_bias] * self.out_bias,
            ),
        }
        if norm := self.qk_norm:
            counts = (self.heads, self.kv_heads) if norm.across_heads else (1, 1)
            roles = ("q_norm", "k_norm") if self.borrows_from is None else ("q_norm",)
            for role, name, count in zip(roles, norm.names, counts, strict=False):
                weight = vector(f"{self.at}.{name}.weight", count * self.head_dim)
                parts[role] = Norm(self._paired(weight), norm.eps, norm.offset)
            if norm.values and self.borrows_from is None:
                parts["v_norm"] = BareNorm(RmsNormSpec(self.head_dim, norm.eps, dtype))
        if self.query_rotary:
            parts["query_angles"] = Angles(self.query_rotary)
        if self.gated:
            parts["gate"] = Weightless(GateSpec(len(heads) * self.head_dim, dtype))
        if self.sinks:
            parts["sinks"] = Values(vector(f"{self.at}.sinks", self.heads).keeping(ROWS, heads))
        return parts

    def scratch(self, dtype: torch.dtype) -> dict[str, Scratch]:
        return {
            "projected": Scratch((sum(self._counts), self.head_dim), dtype),
            "attended": Scratch((self._counts[0], self.head_dim), dtype),
        }

    def state(self, dtype: torch.dtype) -> KvState | None:
        if self.borrows_from is not None:
            return None
        heads, kv_heads = map(len, self._own_heads)
        layout = KvLayout(BLOCK_SIZE, kv_heads, self.head_dim, dtype, AUTO)
        return KvState(layout, self.window, heads, scales_at=self.at)

    def shard(self, split: Split) -> Self:
        """By heads. With too few KV heads, several ranks hold each."""
        if self.qk_norm and self.qk_norm.across_heads:
            return self
        group, columns = self.heads // self.kv_heads, split.uncut(self._out_weight)
        unit = columns // math.gcd(columns, self.head_dim)
        if split.ranks <= self.kv_heads:
            shares = dealt("attention heads", range(self.heads), math.lcm(unit, group), split.ranks)
            heads = shares[split.rank]
        elif split.ranks % self.kv_heads or group % unit:
            message = f"{self.kv_heads} KV heads cannot be shared by {split.ranks} ranks"
            raise UnsupportedError(message)
        else:
            holders = split.ranks // self.kv_heads
            kv_head, holder = divmod(split.rank, holders)
            its_heads = range(kv_head * group, (kv_head + 1) * group)
            heads = dealt("attention heads of a KV head", its_heads, unit, holders)[holder]
        kv_heads = range(heads.start // group, -(-heads.stop // group))
        return replace(self, rank=split.rank, share=(heads, kv_heads))

    def bind(self, own: Own, s: Step) -> Iterator[Bound]:
        query, key, value, gate = self._split(own.projected)
        computed = own.projected.shape[1] - value.shape[1] * self.keys_as_values
        yield from own.qkv.bind(s.normed, own.projected[:, :computed].flatten(1))
        if hasattr(own, "v_norm"):
            yield own.v_norm.bind(key if self.keys_as_values else value, value)
        for role, x in (("q_norm", query), ("k_norm", key)):
            if self.qk_norm and hasattr(own, role):
                groups = x.flatten(1)[:, None] if self.qk_norm.across_heads else x
                yield getattr(own, role).bind(groups, groups)
        if self.clip is not None:
            yield partial(own.projected.clamp_, -self.clip, self.clip)
        affine, heads = getattr(own, "affine", None), query.shape[1]
        end = heads + key.shape[1]
        turned = [(slice(end), own.angles)]
        if self.query_rotary:
            turned = [(slice(heads), own.query_angles), (slice(heads, end), own.angles)]
        for span, angles in turned:
            own_affine = None if affine is None else affine[:, span].contiguous()
            yield own.rope.bind(own.projected[:, span], s.positions, angles.data, own_affine)
        if self.borrows_from is None:
            yield own.write.bind(key, value, own.slots, own.memory)
        yield own.attention.bind(
            query,
            own.memory,
            own.tables,
            s.seq_lens,
            s.query_lens,
            own.attended,
            self.score_scale,
            self.window,
            own.sinks if self.sinks else None,
        )
        if self.gated:
            yield own.gate.bind(own.attended.flatten(1), gate.flatten(1))
        yield from own.out.bind(own.attended.flatten(1), s.output)

    def calibrate(self, own: Own, state: State) -> tuple[dict[str, Tensor | None], bool]:
        """Finds RoPE's affine, unless the keys' scale came with the model."""
        assert isinstance(state, KvState)
        query, key, *_ = self._split(own.projected.cpu())
        codec, affine = state.layout.key, None
        if codec.scale == 1:
            affine = key_affine.fit(query, key, own.angles.rotary, self.score_scale, self.sinks)
        is_shifted = affine is not None and not self.sinks
        harmed = not is_shifted and key_affine.offset_harms(query, key, codec, affine)
        return {"affine": None if affine is None else affine.to(own.projected.device)}, harmed

    def _qkv(self, param: Callable[[str, int], Param]) -> list[Param]:
        """The weights or biases of q, k, v and any gate, given how to name a module's."""
        q, kv = self.heads * self.head_dim, self.kv_heads * self.head_dim
        if self.fused_name:
            fused = param(f"{self.at}.{self.fused_name}", q + 2 * kv)
            spans = range(q), range(q, q + kv), range(q + kv, q + 2 * kv)
            query, key, value = (rows_of(fused, span) for span in spans)
        else:
            sizes = {"q_proj": q * (1 + self.gated), "k_proj": kv, "v_proj": kv}
            query, key, value = (param(f"{self.at}.{name}", n) for name, n in sizes.items())
        if key.precision == "usual":  # few weights, whose errors reach every later token
            key, value = (replace(one, precision="sensitive") for one in (key, value))
        rows, kv_rows = map(self._features, self._own_heads)
        gates = []
        if self.gated:
            query, gate = (self._half_of_each_head(query, half) for half in range(2))
            gates = [gate.keeping(ROWS, rows)]
        cached = [self._paired(key)] if self.keys_as_values else [self._paired(key), value]
        return [
            self._paired(query).keeping(ROWS, rows),
            *(one.keeping(ROWS, kv_rows) for one in cached if self.borrows_from is None),
            *gates,
        ]

    def _half_of_each_head(self, both: Param, half: int) -> Param:
        starts = range(half * self.head_dim, both.shape[0], 2 * self.head_dim)
        order = tuple(start + at for start in starts for at in range(self.head_dim))
        return replace(both, shape=(len(order), *both.shape[1:]), order=order)

    def _paired(self, param: Param) -> Param:
        """With each head's features where RoPE pairs them. Scores do not depend on their order."""
        if not (order := self.rotary.order):
            return param
        heads, rows = range(0, param.shape[0], self.head_dim), param.order or range(param.shape[0])
        return replace(param, order=tuple(rows[head + at] for head in heads for at in order))

    def _split(self, projected: Tensor) -> tuple[Tensor, ...]:
        return projected.split_with_sizes(self._counts, dim=1)

    @property
    def _counts(self) -> list[int]:
        """The heads of a token's query, key, value and gate that this rank computes."""
        heads, kv_heads = map(len, self._own_heads)
        return [heads, *[kv_heads * (self.borrows_from is None)] * 2, heads * self.gated]

    def _features(self, heads: range) -> range:
        return range(heads.start * self.head_dim, heads.stop * self.head_dim)

    @property
    def _own_heads(self) -> tuple[range, range]:
        return self.share or (range(self.heads), range(self.kv_heads))

    @property
    def _out(self) -> str:
        return f"{self.at}.{self.out_name}"

    @property
    def _out_weight(self) -> Param:
        return matrix(f"{self._out}.weight", self.hidden, self.heads * self.head_dim)
