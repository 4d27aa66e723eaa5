"""The fixed tables of TurboQuant: a rotation, and a codebook for the rotated coordinates."""

import functools
import hashlib
import math
from itertools import pairwise
from statistics import NormalDist

import torch
from torch import Tensor


@functools.cache
def rotation(dim: int) -> Tensor:
    """An orthogonal fp64 matrix [dim, dim] that spreads any channel over all: y = x @ rotation.

    It is a Hadamard matrix where dim is a power of two, and otherwise a Hartley matrix, which
    exists at every size and so needs no padding. Fixed pseudo-random signs come first, or a
    constant vector would land in one coordinate.
    """
    index = torch.arange(dim, device="cpu")
    if dim.bit_count() == 1:
        both = index[:, None] & index
        parity = sum((both >> bit for bit in range(1, dim.bit_length())), both) & 1
        matrix = 1 - 2 * parity.double()
    else:
        angle = (index[:, None] * index % dim).double() * (2 * math.pi / dim)
        matrix = angle.cos() + angle.sin()
    signs = [1 - 2 * (byte & 1) for byte in hashlib.shake_128(b"turboquant").digest(dim)]
    return matrix.new_tensor(signs)[:, None] * matrix / math.sqrt(dim)


@functools.cache
def centroids(bits: int) -> Tensor:
    """The 2**bits ascending fp32 levels with the least squared error on N(0, 1): Lloyd-Max.

    Those of 4 bits are rounded to 127ths of the largest, so that they multiply as bytes.
    """
    normal, count = NormalDist(), 2**bits
    levels = [normal.inv_cdf((i + 0.5) / count) for i in range(count)]
    moved = math.inf
    while moved > 1e-12:
        edges = [-math.inf, *((a + b) / 2 for a, b in pairwise(levels)), math.inf]
        means = [
            (normal.pdf(a) - normal.pdf(b)) / (normal.cdf(b) - normal.cdf(a))
            for a, b in pairwise(edges)
        ]
        moved = max(abs(mean - level) for mean, level in zip(means, levels, strict=True))
        levels = means
    if bits == 4:
        levels = [round(127 * level / levels[-1]) * levels[-1] / 127 for level in levels]
    return torch.tensor(levels, dtype=torch.float32, device="cpu")
