"""DeepSeek's latent attention. Only the latent is cached, and it is never expanded.

kv_b_proj would turn a latent into each head's key and value. Its key half is applied to the query
instead, and its value half to the attention's result, in prefill as in decode.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch

from ...ops.op import Bound
from ...reference.formats.latent_layout import LatentLayout
from ...reference.ops.rope import RopeSpec
from ..cache.retention import BLOCK_SIZE
from ..cache.states import LatentState
from .block import Block, Own, Scratch, Step
from .param import COLUMNS, Param, matrix, vector
from .parts import Angles, HeadProjection, Norm, Part, Projection, Weightless
from .rotary import Rotary
from .split import Split, dealt

_EPS = 1e-6  # of the latents' norms, whatever the model's others have


@dataclass(frozen=True, kw_only=True)
class LatentAttention(Block):
    #: The module that its tensors' names start with.
    at: str
    heads: int
    #: Of the latent of the keys and values, and of the queries' if they have one.
    kv_rank: int
    query_rank: int | None
    #: Of a head's query and key: the part that RoPE leaves, and the part that it turns.
    plain_dim: int
    rope_dim: int
    value_dim: int
    rotary: Rotary
    #: Whether RoPE pairs neighbouring features.
    interleaved: bool
    score_scale: float
    #: Of the projections to the latents, and of the output's.
    bias: bool = False
    #: This rank's heads, if not all. Every rank keeps the whole latent.
    share: range | None = None

    def parts(self, dtype: torch.dtype) -> dict[str, Part]:
        at, heads, latent = self.at, self._heads, self.kv_rank + self.rope_dim
        order = (*range(self.kv_rank), *self._turned(self.kv_rank))
        to_latent = matrix(f"{at}.kv_a_proj_with_mqa.weight", latent, self.hidden, "sensitive")
        first = [replace(to_latent, order=order)]
        biases = [replace(vector(f"{at}.kv_a_proj_with_mqa.bias", latent), order=order)]
        parts: dict[str, Part] = {}
        if rank := self.query_rank:
            first.append(matrix(f"{at}.q_a_proj.weight", rank, self.hidden))
            biases.append(vector(f"{at}.q_a_proj.bias", rank))
            parts["q_norm"] = Norm(vector(f"{at}.q_a_layernorm.weight", rank), _EPS)
        columns = self.share and range(heads.start * self.value_dim, heads.stop * self.value_dim)
        out_bias = replace(vector(f"{at}.o_proj.bias", self.hidden), zeroed=bool(self.rank))
        plain, values = (
            range(self.plain_dim),
            range(self.plain_dim, self.plain_dim + self.value_dim),
        )
        return parts | {
            "to_latents": Projection(first, biases * self.bias),
            "kv_norm": Norm(vector(f"{at}.kv_a_layernorm.weight", self.kv_rank), _EPS),
            "q": Projection([self._query_weight]),
            "rope": Weightless(RopeSpec(self.rope_dim, dtype)),
            "angles": Angles(self.rotary),
            "absorb": HeadProjection(self._expansion(plain), len(heads), transposed=True),
            "expand": HeadProjection(self._expansion(values), len(heads)),
            "out": Projection([self._out_weight.keeping(COLUMNS, columns)], [out_bias] * self.bias),
        }

    def scratch(self, dtype: torch.dtype) -> dict[str, Scratch]:
        heads = len(self._heads)
        return {
            "latents": Scratch((self.kv_rank + self.rope_dim + (self.query_rank or 0),), dtype),
            "queries": Scratch((heads * (self.plain_dim + self.rope_dim),), dtype),
            "absorbed": Scratch((heads, self.kv_rank), dtype),
            "attended": Scratch((heads, self.kv_rank), dtype),
            "values": Scratch((heads, self.value_dim), dtype),
        }

    def state(self, dtype: torch.dtype) -> LatentState:
        layout = LatentLayout(BLOCK_SIZE, self.kv_rank, self.rope_dim, dtype)
        return LatentState(layout, None, len(self._heads), scales_at=self.at)

    def shard(self, split: Split) -> Self:
        columns = split.uncut(self._out_weight)
        unit = columns // math.gcd(columns, self.value_dim)
        shares = dealt("attention heads", range(self.heads), unit, split.ranks)
        return replace(self, rank=split.rank, share=shares[split.rank])

    def bind(self, own: Own, s: Step) -> Iterator[Bound]:
        heads, key_dim = len(self._heads), self.kv_rank + self.rope_dim
        ends = [self.kv_rank, key_dim]
        latent, rope_key, query_latent = own.latents[:, None].tensor_split(ends, 2)
        parts = own.queries.tensor_split([heads * self.plain_dim], 1)
        plain, turned = (part.unflatten(1, (heads, -1)) for part in parts)
        yield from own.to_latents.bind(s.normed, own.latents)
        yield own.kv_norm.bind(latent, latent)
        if self.query_rank:
            yield own.q_norm.bind(query_latent, query_latent)
        yield from own.q.bind(query_latent[:, 0] if self.query_rank else s.normed, own.queries)
        yield from (own.rope.bind(x, s.positions, own.angles.data) for x in (rope_key, turned))
        yield own.write.bind(own.latents[:, :key_dim], own.slots, own.memory)
        yield own.absorb.bind(plain, own.absorbed)
        cache = own.memory, own.tables, s.seq_lens, s.query_lens
        yield own.attention.bind(own.absorbed, turned, *cache, own.attended, self.score_scale)
        yield own.expand.bind(own.attended, own.values)
        yield from own.out.bind(own.values.flatten(1), s.output)

    def _turned(self, first: int) -> list[int]:
        """RoPE's features from `first` on, with each pair half of them apart."""
        features = list(range(first, first + self.rope_dim))
        return features[0::2] + features[1::2] if self.interleaved else features

    def _of_each_head(self, weight: Param, *parts: Sequence[int]) -> Param:
        """The first part of the rows of each of this rank's heads, and then the next part."""
        size = weight.shape[0] // self.heads
        order = tuple(head * size + at for part in parts for head in self._heads for at in part)
        return replace(weight, shape=(len(order), weight.shape[1]), order=order)

    def _expansion(self, rows: range) -> Param:
        height = self.heads * (self.plain_dim + self.value_dim)
        weight = matrix(f"{self.at}.kv_b_proj.weight", height, self.kv_rank)
        return self._of_each_head(replace(weight, precision="decoded"), rows)

    @property
    def _query_weight(self) -> Param:
        name = f"{self.at}.{'q_b_proj' if self.query_rank else 'q_proj'}.weight"
        rows = self.heads * (self.plain_dim + self.rope_dim)
        weight = matrix(name, rows, self.query_rank or self.hidden)
        return self._of_each_head(weight, range(self.plain_dim), self._turned(self.plain_dim))

    @property
    def _heads(self) -> range:
        return self.share or range(self.heads)

    @property
    def _out_weight(self) -> Param:
        return matrix(f"{self.at}.o_proj.weight", self.hidden, self.heads * self.value_dim)
