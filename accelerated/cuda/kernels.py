"""The capabilities of the CUDA kernels."""

from pathlib import Path

import torch

from ...registry import AtMost, Kernel, OneOf
from ..native.abi import CONSTANTS
from ..native.build import CUDA
from . import cublas, kv_layout
from .device import CUBLAS_NAME
from .kv_layout import KvConvert, KvCopy, KvGather, KvWrite

_LIMITS = (
    OneOf("dtype", (torch.bfloat16, torch.float16)),
    AtMost("head_dim", CONSTANTS["kWidestHead"]),
)
_SOURCES = Path(kv_layout.__file__), *CUDA.sources()

KERNELS = tuple(
    Kernel(op, "cuda", CUDA.name, make, "cuda", limits=_LIMITS, invariant=True, sources=_SOURCES)
    for op, make in (
        ("kv_write", KvWrite),
        ("kv_gather", KvGather),
        ("kv_copy", KvCopy),
        ("kv_export", KvConvert),
        ("kv_import", KvConvert),
    )
)

# Not invariant: cuBLAS picks its algorithm, and so the order of a sum, by the number of tokens.
CUBLAS = Kernel(
    "linear",
    "cuda",
    CUBLAS_NAME,
    cublas.Linear,
    "cuda",
    limits=(OneOf("dtype", cublas.DTYPES), OneOf("quantization", (None,))),
    sources=(Path(cublas.__file__),),
)
