"""The capabilities of the CUDA kernels."""

import torch

from ...registry import AtMost, Kernel, OneOf
from ..native.abi import CONSTANTS
from ..native.build import CUDA
from . import cublas
from .device import CUBLAS_NAME
from .kv_layout import KvConvert, KvCopy, KvGather, KvWrite

_LIMITS = (
    OneOf("dtype", (torch.bfloat16, torch.float16)),
    AtMost("head_dim", CONSTANTS["kWidestHead"]),
)

# Emulated: their bodies have run on the host, and the machine code has only been compiled.
KERNELS = tuple(
    Kernel(op, "cuda", CUDA.name, make, "cuda", limits=_LIMITS, invariant=True, evidence="emulated")
    for op, make in (
        ("kv_write", KvWrite),
        ("kv_gather", KvGather),
        ("kv_copy", KvCopy),
        ("kv_export", KvConvert),
        ("kv_import", KvConvert),
    )
)

# Not invariant: cuBLAS picks its algorithm, and so the order of a sum, by the number of tokens.
# Emulated: it has run with torch's CPU products in the place of cuBLAS's.
CUBLAS = Kernel(
    "linear",
    "cuda",
    CUBLAS_NAME,
    cublas.Linear,
    "cuda",
    limits=(OneOf("dtype", cublas.DTYPES), OneOf("quantization", (None,))),
    evidence="emulated",
)
