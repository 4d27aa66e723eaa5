"""The capabilities of the CUDA kernels."""

import torch

from ...registry import AtMost, Kernel, OneOf
from .build import NAME
from .call import CONSTANTS
from .kv_layout import KvConvert, KvCopy, KvGather, KvWrite

_LIMITS = (
    OneOf("dtype", (torch.bfloat16, torch.float16)),
    AtMost("head_dim", CONSTANTS["kWidestHead"]),
)

# Emulated: their bodies have run on the host, and the machine code has only been compiled.
KERNELS = tuple(
    Kernel(op, "cuda", NAME, factory, "cuda", limits=_LIMITS, invariant=True, evidence="emulated")
    for op, factory in (
        ("kv_write", KvWrite),
        ("kv_gather", KvGather),
        ("kv_copy", KvCopy),
        ("kv_export", KvConvert),
        ("kv_import", KvConvert),
    )
)
