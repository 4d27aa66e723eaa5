from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from ..precision import widen


@dataclass(frozen=True)
class ShortConvSpec:
    op: ClassVar[str] = "short_conv"
    channels: int
    taps: int
    dtype: torch.dtype

    def __post_init__(self) -> None:
        if self.taps < 2:
            raise ValueError(f"a short convolution has at least 2 taps, not {self.taps}")

    @property
    def history(self) -> int:
        """How many past tokens a state holds."""
        return self.taps - 1


def short_conv(
    x: Tensor,
    in_gate: Tensor,
    out_gate: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    states: Tensor,
    loads: Tensor,
    saves: Tensor,
    query_lens: Tensor,
) -> Tensor:
    """LFM2's gated causal convolution, in which each channel is on its own. It changes `states`.

        u = in_gate * x
        out[t] = out_gate[t] * (bias + sum over j of weight[j] * u[t - taps + 1 + j])

    x and the gates: [tokens, channels], the runs of several sequences one after another, each
    `query_lens` long; a run may be empty. weight: [taps, channels]. bias: [channels]. The result
    is rounded once, to x's dtype.

    states: [slots, taps - 1, channels], each the last u's of some sequence, oldest first. Before a
    run come those of slot `loads[seq]`, or zeros if that is -1. After token t they are written to
    slot `saves[t]`, unless that is -1. A sequence may save to the slot that it loads, and to one
    slot many times; but no other sequence may load or save a slot that it saves to.
    """
    lengths, history = query_lens.tolist(), len(weight) - 1
    if min(lengths, default=0) < 0 or sum(lengths) != len(x):
        raise ValueError(f"query_lens must be lengths that add up to the {len(x)} tokens")
    for name, slots in (("loads", loads), ("saves", saves)):
        if ((slots < -1) | (slots >= len(states))).any():
            raise ValueError(f"{name} has a slot out of range: there are {len(states)}")

    u = widen(in_gate) * widen(x)
    sums = torch.zeros_like(u) if bias is None else bias.to(u.dtype).repeat(len(u), 1)
    runs = u.split(lengths), sums.split(lengths), saves.split(lengths)
    for load, new, own_sums, own_saves in zip(loads.tolist(), *runs, strict=True):
        seen = torch.cat([states[load] if load >= 0 else u.new_zeros(states.shape[1:]), new])
        for j, tap in enumerate(weight):
            own_sums += tap * seen[j : j + len(new)]
        for t, slot in enumerate(own_saves.tolist(), 1):
            if slot >= 0:
                states[slot] = seen[t : t + history]
    return (widen(out_gate) * sums).to(x.dtype)
