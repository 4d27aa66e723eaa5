from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from ..precision import widen
from .slots import run_lengths

#: Joins the squares of a query or a key, under the root that gives its length.
UNIT_EPS = 1e-6


@dataclass(frozen=True)
class DeltaRuleSpec:
    op: ClassVar[str] = "delta_rule"
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    eps: float
    dtype: torch.dtype

    def __post_init__(self) -> None:
        if min(sizes := (self.key_heads, self.value_heads, self.key_dim, self.value_dim)) < 1:
            raise ValueError(f"the delta rule's heads and their sizes must be positive: {sizes}")
        if self.value_heads % self.key_heads:
            raise ValueError(
                f"{self.value_heads} value heads are not a multiple of {self.key_heads} key heads"
            )


def delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    a: Tensor,
    b: Tensor,
    z: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    weight: Tensor,
    states: Tensor,
    loads: Tensor,
    saves: Tensor,
    query_lens: Tensor,
    eps: float,
) -> Tensor:
    """The gated delta rule of Qwen3.5, with the gated norm after it. It changes `states`.

    Each value head has a matrix S, which maps keys to values. With k of length 1, and q of length
    1 / sqrt(key_dim), a token does this:

        S *= exp(-exp(a_log) * softplus(a + dt_bias))
        S += outer(k, sigmoid(b) * (v - k @ S))
        out = rms_norm(q @ S) * weight * silu(z)

    query, key: [tokens, key_heads, key_dim]; consecutive value heads share a key head. value, z:
    [tokens, value_heads, value_dim]. a, b: [tokens, value_heads]. a_log, dt_bias: [value_heads].
    weight: [value_dim]. The result has value's shape, and is rounded once, to its dtype.

    states: [slots, value_heads, key_dim, value_dim], addressed as `slots.py` describes.
    """
    runs = pairwise(accumulate(run_lengths(states, loads, saves, query_lens), initial=0))
    group = value.shape[1] // key.shape[1]
    q, k = (_unit(widen(x)).repeat_interleave(group, 1)[..., None] for x in (query, key))
    q, v = q * key.shape[2] ** -0.5, widen(value)[:, :, None]
    decay = (-a_log.exp() * softplus(widen(a) + dt_bias)).exp()[..., None, None]
    rate = widen(b).sigmoid()[..., None, None]

    read, targets = torch.empty_like(widen(value)), saves.tolist()
    for load, (start, stop) in zip(loads.tolist(), runs, strict=True):
        state = states[load] if load >= 0 else v.new_zeros(states.shape[1:])
        for t in range(start, stop):
            state = decay[t] * state
            state += k[t] * (rate[t] * (v[t] - (k[t] * state).sum(1, keepdim=True)))
            read[t] = (q[t] * state).sum(1)
            if targets[t] >= 0:
                states[targets[t]] = state
    normed = read * (read.square().mean(-1, keepdim=True) + eps).rsqrt()
    return (normed * weight * silu(widen(z))).to(value.dtype)


def _unit(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + UNIT_EPS).rsqrt()
