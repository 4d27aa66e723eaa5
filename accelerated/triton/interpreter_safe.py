"""Helpers that mean the same on a GPU and in Triton's interpreter.

The interpreter gets bf16 arithmetic and casts to bf16 wrong, and in Triton 3.6 cannot run a `for`
with a run-time bound. So kernels widen as they load, and loop with `while` or `loop`. Only
this module may ask which of the two it runs in.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
_NAN_BITS = tl.constexpr(0x7FC00000)


@triton.jit
def load_fp32(pointers: tl.tensor, mask: tl.tensor, other: tl.constexpr) -> tl.tensor:
    """Loads bf16, fp16 or fp32 as fp32, with `other` where `mask` is false."""
    return tl.where(mask, widen(tl.load(pointers, mask=mask)), other)


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    """bf16, fp16 or fp32 as fp32."""
    if x.dtype == tl.bfloat16:
        x = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return x.to(tl.float32)


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """fp32 rounded to the nearest bf16 or fp16, and ties to even."""
    if _INTERPRETED and dtype == tl.bfloat16:
        bits = x.to(tl.uint32, bitcast=True)
        bits = tl.where(x == x, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0)
        x = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return x.to(dtype)


@triton.jit
def times(x: tl.tensor, factor: tl.constexpr) -> tl.tensor:
    """bf16 times a number that bf16 holds."""
    return narrow(widen(x) * factor, x.dtype) if _INTERPRETED else x * factor


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, sums: tl.tensor) -> tl.tensor:
    """sums + a @ b for two matrices of one dtype, in fp32; for bf16 and fp16, on tensor cores."""
    if _INTERPRETED:
        a, b = widen(a), widen(b)
    return tl.dot(a, b, sums, input_precision="ieee")


@triton.jit
def nan_unless(condition: tl.tensor) -> tl.tensor:
    """0 or NaN. From bits, as Triton checks that a global constant still equals itself."""
    return tl.where(condition, 0, _NAN_BITS).to(tl.float32, bitcast=True)


def _count(start: Any, stop: tl.tensor) -> Iterator[tl.tensor]:
    at = stop - stop + start
    while at < stop:
        yield at
        at += 1


#: `range` with run-time bounds. On a GPU it is a `for`, which unlike `while` is pipelined.
loop = _count if _INTERPRETED else tl.range


@contextlib.contextmanager
def launching_on(device: torch.device) -> Iterator[None]:
    """Triton launches on the current device; its interpreter warns of infinities through numpy."""
    on_device = torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()
    with on_device, np.errstate(all="ignore"):
        yield
