"""Seeded weights in any format, for self-checks, conformance and benchmarks."""

from collections.abc import Sequence

import torch

from ..reference.formats.weight_codes import FP8, MXFP4, exponent_of
from ..reference.formats.weight_formats import QuantizedWeight, Weight, WeightFormat

_CPU = torch.device("cpu")


def random_weight(
    rng: torch.Generator,
    format: WeightFormat | None,
    dtype: torch.dtype,
    shape: Sequence[int],
    std: float,
) -> Weight:
    """On the CPU. Every code is as likely as any other, and no two groups need share a scale."""
    if format is None:
        return (torch.randn(tuple(shape), generator=rng, device=_CPU) * std).to(dtype)
    weight = QuantizedWeight.empty(format, shape, _CPU)
    weight.codes.random_(256, generator=rng)
    if format.code == FP8:
        weight.codes.masked_fill_(weight.codes & 0x7F == 0x7F, 0x80)  # NaN is not a weight
    if weight.zeros is not None:
        weight.zeros.random_(16, generator=rng)
    spread = 0.5 + 3 * torch.rand(weight.scales.shape, generator=rng, device=_CPU)
    scales = spread.float() * (std / format.code.highest)
    signs = torch.randint(2, scales.shape, generator=rng, device=_CPU) * 2 - 1
    weight.scales.copy_(exponent_of(scales) + 127 if format.code == MXFP4 else scales * signs)
    return weight
