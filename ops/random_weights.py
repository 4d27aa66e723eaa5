"""Seeded weights in any format, for self-checks, conformance and benchmarks."""

from collections.abc import Sequence

import torch

from ..reference.formats.weight_codes import FP8, MXFP4, exponent_of
from ..reference.formats.weight_formats import QuantizedWeight, Weight, WeightFormat

_CPU = torch.device("cpu")
_TYPICAL_SUBSCALE = 64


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
        weight.zeros.random_(1 << format.code.bits, generator=rng)
    size = std / format.code.highest / (_TYPICAL_SUBSCALE if format.subgroup else 1)

    def factors(shape: torch.Size) -> torch.Tensor:
        spread = 0.5 + 3 * torch.rand(shape, generator=rng, device=_CPU)
        return spread.float() * size * (torch.randint(2, shape, generator=rng, device=_CPU) * 2 - 1)

    scales = factors(weight.scales.shape)
    weight.scales.copy_(exponent_of(scales) + 127 if format.code == MXFP4 else scales)
    if weight.minimums is not None:
        weight.minimums.copy_(factors(scales.shape) * (format.code.highest / 2))
    for part in (weight.subscales, weight.subminimums):
        if part is not None:
            part.random_(-128, 128, generator=rng)
    if weight.order is not None:
        weight.order.copy_(torch.rand(weight.order.shape, generator=rng, device=_CPU).argsort())
    return weight
