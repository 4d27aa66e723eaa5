"""Helpers that mean the same on a GPU and in Triton's interpreter.

The interpreter gets bf16 arithmetic and casts to bf16 wrong, and in Triton 3.6 cannot run a `for`
with a run-time bound. So kernels widen as they load, and loop with `while`.
"""

import contextlib
from collections.abc import Iterator

import numpy as np
import torch
import triton
import triton.language as tl


@triton.jit
def load_fp32(pointers: tl.tensor, mask: tl.tensor, other: tl.constexpr) -> tl.tensor:
    """Loads bf16, fp16 or fp32 as fp32, with `other` where `mask` is false."""
    x = tl.load(pointers, mask=mask)
    if x.dtype == tl.bfloat16:
        x = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return tl.where(mask, x.to(tl.float32), other)


@contextlib.contextmanager
def launching_on(device: torch.device) -> Iterator[None]:
    """Triton launches on the current device; its interpreter warns of infinities through numpy."""
    on_device = torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()
    with on_device, np.errstate(all="ignore"):
        yield
