"""The sizes, dtypes and values that cases are made of."""

import torch
from torch import Tensor

DTYPES = (torch.bfloat16, torch.float16, torch.float32)

#: Lanes of a vector in the portable, AVX2 and AVX-512 tiers.
LANES = (4, 8, 16)
#: Rows of a matrix tile in those tiers, and of a block of tiles.
ROW_TILES = (6, 12, 48)


def around(*tiles: int) -> list[int]:
    """1, and each tile's size with its two neighbours."""
    return sorted({1, *(tile + step for tile in tiles for step in (-1, 0, 1))})


def normal(rng: torch.Generator, dtype: torch.dtype, *shape: int, std: float = 1.0) -> Tensor:
    return (torch.randn(shape, generator=rng) * std).to(dtype)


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
