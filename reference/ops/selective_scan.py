import math
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from ..precision import widen
from .rms_norm import rms_norm
from .slots import run_lengths


@dataclass(frozen=True)
class SelectiveScanSpec:
    op: ClassVar[str] = "selective_scan"
    heads: int
    head_dim: int
    groups: int
    state_dim: int
    eps: float
    dtype: torch.dtype
    min_step: float = 0.0
    max_step: float | None = None

    def __post_init__(self) -> None:
        if min(sizes := (self.heads, self.head_dim, self.groups, self.state_dim)) < 1:
            raise ValueError(f"the scan's heads, groups and their sizes must be positive: {sizes}")
        if self.heads % self.groups:
            raise ValueError(f"{self.heads} heads are not a multiple of {self.groups} groups")
        least, most = self.step_limits
        if not (0 <= least <= most and least < math.inf):
            raise ValueError(f"a time step cannot be limited to between {least} and {most}")

    @property
    def step_limits(self) -> tuple[float, float]:
        return self.min_step, math.inf if self.max_step is None else self.max_step

    @property
    def norm_width(self) -> int:
        return self.heads // self.groups * self.head_dim


def selective_scan(
    x: Tensor,
    b: Tensor,
    c: Tensor,
    dt: Tensor,
    z: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    d: Tensor,
    weight: Tensor,
    states: Tensor,
    loads: Tensor,
    saves: Tensor,
    query_lens: Tensor,
    eps: float,
    step_limits: tuple[float, float],
) -> Tensor:
    """Mamba-2's scan, with the gated norm after it. It changes `states`.

    Each head has a matrix S. Consecutive heads form a group, which shares b, c and a norm. A token
    does this:

        step = clamp(softplus(dt + dt_bias), *step_limits)
        S = exp(-exp(a_log) * step) * S + outer(b, step * x)
        out = rms_norm((c @ S + d * x) * silu(z)) * weight

    x, z: [tokens, heads, head_dim]. b, c: [tokens, groups, state_dim]. dt: [tokens, heads]. a_log,
    dt_bias, d: [heads]. weight: [heads, head_dim]. The result has x's shape, and is rounded once,
    to its dtype.

    states: [slots, heads, state_dim, head_dim], addressed as `slots.py` describes.
    """
    runs = pairwise(accumulate(run_lengths(states, loads, saves, query_lens), initial=0))
    heads, groups = x.shape[1], b.shape[1]
    b, c = (widen(one).repeat_interleave(heads // groups, 1)[..., None] for one in (b, c))
    step = softplus(widen(dt) + dt_bias).clamp(*step_limits)
    decay = (-a_log.exp() * step).exp()[..., None, None]
    written = (step[..., None] * widen(x))[:, :, None]

    read, targets = d[:, None] * widen(x), saves.tolist()
    for load, (start, stop) in zip(loads.tolist(), runs, strict=True):
        state = states[load] if load >= 0 else read.new_zeros(states.shape[1:])
        for t in range(start, stop):
            state = decay[t] * state + b[t] * written[t]
            read[t] += (c[t] * state).sum(1)
            if targets[t] >= 0:
                states[targets[t]] = state
    gated = (read * silu(widen(z))).unflatten(1, (groups, -1)).flatten(2)
    return rms_norm(gated, weight.view(groups, -1), eps).view(x.shape).to(x.dtype)
