from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from ..precision import widen
from .slots import run_lengths


@dataclass(frozen=True)
class ShortConvSpec:
    op: ClassVar[str] = "short_conv"
    channels: int
    taps: int
    dtype: torch.dtype
    #: Whether a SiLU follows the sum.
    silu: bool = False

    def __post_init__(self) -> None:
        if self.taps < 2:
            raise ValueError(f"a short convolution has at least 2 taps, not {self.taps}")

    @property
    def history(self) -> int:
        """How many past tokens a state holds."""
        return self.taps - 1


def short_conv(
    x: Tensor,
    in_gate: Tensor | None,
    out_gate: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    states: Tensor,
    loads: Tensor,
    saves: Tensor,
    query_lens: Tensor,
    silu: bool = False,
) -> Tensor:
    """A causal convolution in which each channel is on its own. It changes `states`.

        u = in_gate * x
        sum[t] = bias + sum over j of weight[j] * u[t - taps + 1 + j]
        out = out_gate * sum, or out_gate * silu(sum)

    x and the gates: [tokens, channels]; an absent gate is 1. weight: [taps, channels]. bias:
    [channels]. The result is rounded once, to x's dtype.

    states: [slots, taps - 1, channels], each the last u's of some sequence, oldest first. They are
    addressed as `slots.py` describes.
    """
    lengths, history = run_lengths(states, loads, saves, query_lens), len(weight) - 1
    u = widen(x) if in_gate is None else widen(in_gate) * widen(x)
    sums = torch.zeros_like(u) if bias is None else bias.to(u.dtype).repeat(len(u), 1)
    runs = u.split(lengths), sums.split(lengths), saves.split(lengths)
    for load, new, own_sums, own_saves in zip(loads.tolist(), *runs, strict=True):
        seen = torch.cat([states[load] if load >= 0 else u.new_zeros(states.shape[1:]), new])
        for j, tap in enumerate(weight):
            own_sums += tap * seen[j : j + len(new)]
        for t, slot in enumerate(own_saves.tolist(), 1):
            if slot >= 0:
                states[slot] = seen[t : t + history]
    if silu:
        sums = torch.nn.functional.silu(sums)
    return (sums if out_gate is None else widen(out_gate) * sums).to(x.dtype)
