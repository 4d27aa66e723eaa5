"""The capabilities of the C++ kernels."""

from functools import partial

import torch

from ...registry import AtMost, Evidence, Kernel, Limit, MultipleOf, OneOf
from ..sampling import MAX_VOCAB_SIZE
from .attention import Attention, KvWrite
from .build import TIERS
from .call import Native
from .experts import Experts
from .linear import Linear
from .rowwise import RmsNorm, Rope, Route
from .sample import Sample

_HALF = OneOf("dtype", (torch.bfloat16, torch.float16))
_HALF_OR_SINGLE = OneOf("dtype", (*_HALF.values, torch.float32))
_BF16 = OneOf("dtype", (torch.bfloat16,))

_OPS: dict[str, tuple[type[Native], tuple[Limit, ...]]] = {
    "linear": (Linear, (_HALF,)),
    "experts": (Experts, (_HALF,)),
    "route": (Route, ()),
    "rms_norm": (RmsNorm, (_HALF,)),
    "rope": (Rope, (_HALF, MultipleOf("head_dim", 2))),
    "kv_write": (KvWrite, (_HALF,)),
    "attention": (Attention, (_HALF,)),
    "sample": (Sample, (_HALF_OR_SINGLE, AtMost("vocab_size", MAX_VOCAB_SIZE))),
}


def _kernel(
    op: str, backend: str, tier: str, limits: tuple[Limit, ...], evidence: Evidence = "hardware"
) -> Kernel:
    features = next(t.features for t in TIERS if t.name == tier)
    return Kernel(
        op,
        backend,
        tier,
        partial(_OPS[op][0], tier=tier),
        device_type="cpu",
        features=features,
        limits=limits,
        invariant=True,
        evidence=evidence,
        priority=len(features),
    )


KERNELS = (
    *(
        _kernel(op, tier, tier, limits)
        for op, (_, limits) in _OPS.items()
        for tier in ("portable", "avx2", "avx512")
    ),
    *(_kernel(op, "avx512", "avx512_bf16", (_BF16,), "emulated") for op in ("linear", "experts")),
)
