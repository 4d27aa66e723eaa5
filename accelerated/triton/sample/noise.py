"""The sampler's noise in fp32. reference/sampling/noise.py defines it and its blocks."""

import triton
import triton.language as tl

from ....reference.sampling import noise

BLOCK = tl.constexpr(noise.BLOCK)
_EXTRA_WAIT = tl.constexpr(noise.EXTRA_WAIT)
_SHORTEST_WAIT = tl.constexpr(noise.SHORTEST_WAIT)
_FIRST_TOKEN = tl.constexpr(noise.FIRST_TOKEN)


@triton.jit
def _scramble(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def _bits(key: tl.tensor, use: tl.constexpr, numbers: tl.tensor) -> tl.tensor:
    counters = numbers.to(tl.uint32) * 4 + use
    return _scramble(_scramble(counters ^ key.to(tl.uint32)) ^ (key >> 32).to(tl.uint32))


@triton.jit
def _uniform(bits: tl.tensor) -> tl.tensor:
    return (bits.to(tl.float32) + 0.5) * 2.0**-32


@triton.jit
def _exponential(bits: tl.tensor) -> tl.tensor:
    """-ln(1 - u). Subtracting from 1 would lose a small u, and could round a large one to ln 0."""
    u = _uniform(bits)
    s = u / (2.0 - u)
    square = s * s
    twice_atanh = s * (2.0 + square * (2 / 3 + square * (2 / 5 + square * (2 / 7))))
    return tl.where(u < 0.25, twice_atanh, -tl.log(_uniform(bits ^ 0xFFFFFFFF)))


@triton.jit
def shortest_wait(key: tl.tensor, blocks: tl.tensor) -> tl.tensor:
    return _exponential(_bits(key, _SHORTEST_WAIT, blocks)) * (1.0 / BLOCK)


@triton.jit
def gumbel(key: tl.tensor, blocks: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """The noise of `tokens` [n, BLOCK], which make up `blocks` [n]."""
    first = (_bits(key, _FIRST_TOKEN, blocks) % BLOCK).to(tl.int32)
    extra = _exponential(_bits(key, _EXTRA_WAIT, tokens))
    extra = tl.where(tokens % BLOCK == first[:, None], 0.0, extra)
    return -tl.log(shortest_wait(key, blocks)[:, None] + extra)
