"""The sizes, dtypes and values that cases are made of."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ....ops.random_weights import random_weight
from ....reference.formats.weight_codes import FP8, INT4, INT5, INT6, INT8, IQ4, UINT4, UINT5
from ....reference.formats.weight_formats import QuantizedWeight, Weight, WeightFormat
from ....reference.ops.quantize import CONVERSIONS

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
HALVES = DTYPES[:2]
EACH_DTYPE = tuple({"dtype": dtype} for dtype in DTYPES)

#: Lanes of a vector in the portable, AVX2 and AVX-512 tiers.
LANES = (4, 8, 16)
#: Rows of a matrix tile in those tiers, and of a block of tiles.
ROW_TILES = (6, 12, 48)

#: What conversion gives, and the other kinds of scale that checkpoints have.
WEIGHT_FORMATS = (
    *CONVERSIONS.values(),
    WeightFormat(INT8, 0, torch.float32),
    WeightFormat(FP8, 0, torch.float16),
    WeightFormat(FP8, 256, torch.float32),
    WeightFormat(INT4, 0, torch.bfloat16, zero_points=True),
    WeightFormat(INT4, 96, torch.float32, zero_points=True),
    WeightFormat(INT4, 128, torch.float16, zero_points=True),
)

#: The other block formats: GGUF's, and GPTQ's with 8 bits or with act-order.
BLOCK_FORMATS = (
    WeightFormat(INT8, 32, torch.float16),
    WeightFormat(INT8, 64, torch.bfloat16, zero_points=True),
    WeightFormat(INT5, 32, torch.float16),
    WeightFormat(UINT4, 256, torch.float16, subgroup=32),
    WeightFormat(UINT5, 32, torch.float16),
    WeightFormat(INT6, 256, torch.float16, subgroup=16),
    WeightFormat(IQ4, 256, torch.float16, subgroup=32),
    WeightFormat(INT4, 64, torch.float16, zero_points=True, reordered=True),
)
#: Those that only combine what the above have.
RARER_FORMATS = (
    WeightFormat(UINT4, 32, torch.float16),
    WeightFormat(UINT5, 256, torch.float16, subgroup=32),
    WeightFormat(IQ4, 32, torch.float16),
    WeightFormat(INT8, 128, torch.float16, reordered=True),
    WeightFormat(INT8, 0, torch.float32, zero_points=True),
)
EVERY_FORMAT = *WEIGHT_FORMATS, *BLOCK_FORMATS, *RARER_FORMATS

#: The activations' dtype and the weights' format, for the cases at real sizes.
EACH_PRODUCT: tuple[dict[str, Any], ...] = (
    *({"dtype": dtype, "weights": None} for dtype in DTYPES),
    *({"dtype": dtype, "weights": format} for dtype in HALVES for format in CONVERSIONS.values()),
)


def around(*tiles: int) -> list[int]:
    """1, and each tile's size with its two neighbours."""
    return sorted({1, *(tile + step for tile in tiles for step in (-1, 0, 1))})


def normal(rng: torch.Generator, dtype: torch.dtype, *shape: int, std: float = 1.0) -> Tensor:
    return (torch.randn(shape, generator=rng) * std).to(dtype)


def weights(
    name: str,
    rng: torch.Generator,
    format: WeightFormat | None,
    dtype: torch.dtype,
    *shape: int,
    std: float,
) -> dict[str, Tensor]:
    """A weight's parts, as inputs."""
    return parts_of(name, random_weight(rng, format, dtype, shape, std))


def parts_of(name: str, weight: Weight) -> dict[str, Tensor]:
    parts = weight.named_parts if isinstance(weight, QuantizedWeight) else {"codes": weight}
    return {_input_name(name, part): tensor for part, tensor in parts.items()}


def weight_in(
    inputs: Mapping[str, Tensor], name: str, format: WeightFormat | None, in_features: int
) -> Weight:
    """The weight whose parts are among these inputs."""
    if not format:
        return inputs[name]
    parts = *format.row(in_features), *["order"] * format.reordered
    return QuantizedWeight(format, in_features, **{p: inputs[_input_name(name, p)] for p in parts})


def mask_of(count: int, indices: Tensor) -> Tensor:
    """Which of `count` rows the indices name."""
    return torch.zeros(count, dtype=torch.bool).index_fill(0, indices[indices >= 0].long(), True)


def _input_name(name: str, part: str) -> str:
    return name if part == "codes" else f"{name}_{part}"


def activations(
    rng: torch.Generator, dtype: torch.dtype, *shape: int, extreme: bool = False, degree: int = 1
) -> Tensor:
    """Normal rows. With `extreme` they are in turn huge, tiny, zero, positive, NaN and normal.

    Huge and tiny are such that a product of `degree` of them nears the ends of fp16's range or,
    for the other dtypes, such that its square nears those of fp32's.
    """
    x = torch.randn(shape, generator=rng)
    if extreme:
        huge, tiny = (2e3, 1e-6) if dtype == torch.float16 else (1e15, 1e-15)
        x[0::6] *= huge ** (1 / degree)
        x[1::6] *= tiny ** (1 / degree)
        x[2::6] = 0
        x[3::6] = x[3::6].abs()
        x[4::6, ..., -1] = torch.nan
    return x.to(dtype)
