"""The sampler's noise: a pure function of (seed, completion index, position, token id).

Each token waits an independent Exp(1) time, and -ln(wait) is its Gumbel noise. The waits are made
a block of tokens at a time. The shortest of BLOCK such waits is Exp(1) / BLOCK, and is equally
likely to be any token's; as the exponential has no memory, the others wait a fresh Exp(1) longer.
So one number bounds the noise of a whole block, and a kernel can skip the blocks that cannot win.
"""

from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

BLOCK = 128
#: The three uses of random bits. Draw n of a use has the counter 4n + use.
EXTRA_WAIT, SHORTEST_WAIT, FIRST_TOKEN = range(3)

_MASK32, _MASK64 = 2**32 - 1, 2**64 - 1
_GOLDEN = 0x9E3779B97F4A7C15

Key = TypeVar("Key", int, NDArray[np.uint64])


def derive(key: Key, number: int) -> Key:
    """Output `number` of the SplitMix64 generator that starts from `key`."""
    z: Any = (key + (number + 1) * _GOLDEN) & _MASK64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 & _MASK64
    z = (z ^ z >> 27) * 0x94D049BB133111EB & _MASK64
    mixed: Key = z ^ z >> 31
    return mixed


def completion_key(seed: Key, index: int) -> Key:
    """`derive(completion_key, position)` is the key of one draw."""
    return derive(derive(seed, 0), index)


def scramble(x: Tensor) -> Tensor:
    """MurmurHash3's 32-bit finalizer, on int64."""
    x = (x ^ x >> 16) * 0x85EBCA6B & _MASK32
    x = (x ^ x >> 13) * 0xC2B2AE35 & _MASK32
    return x ^ x >> 16


def random_bits(key: int, use: int, numbers: Tensor) -> Tensor:
    """32 bits for each number."""
    return scramble(scramble((4 * numbers + use) ^ (key & _MASK32)) ^ (key >> 32))


def exponential(bits: Tensor) -> Tensor:
    """Exp(1), never 0 or infinite. Small bits give the short waits, where floats are densest."""
    return -torch.log1p(-(bits.double() + 0.5) / 2**32)


def gumbel(key: int, vocab_size: int, device: torch.device) -> Tensor:
    """Standard Gumbel noise for every token, in fp64."""
    blocks = torch.arange(-(-vocab_size // BLOCK), device=device)[:, None]
    places = torch.arange(BLOCK, device=device)
    shortest = exponential(random_bits(key, SHORTEST_WAIT, blocks)) / BLOCK
    is_first = places == random_bits(key, FIRST_TOKEN, blocks) % BLOCK
    extra = exponential(random_bits(key, EXTRA_WAIT, blocks * BLOCK + places))
    waits = shortest + extra.masked_fill(is_first, 0)
    return -waits.log().flatten()[:vocab_size]
