"""The capabilities of the C++ kernels."""

import inspect
from functools import partial
from pathlib import Path

import torch

from ...registry import AtMost, Kernel, Limit, MultipleOf, OneOf
from ..native.build import CPU, TIERS, Tier
from ..sampling import MAX_VOCAB_SIZE
from .attention import Attention, KvWrite, LatentAttention, LatentWrite
from .call import Native
from .delta_rule import DeltaRule
from .experts import Experts
from .linear import HeadLinear, Linear
from .pointwise import Add, Gate, Reweight, Softcap
from .quantize import Quantize
from .repack import Repack
from .rowwise import RmsNorm, Rope, Route
from .sample import Sample
from .selective_scan import SelectiveScan
from .short_conv import ShortConv

_HALF = OneOf("dtype", (torch.bfloat16, torch.float16))
_HALF_OR_SINGLE = OneOf("dtype", (*_HALF.values, torch.float32))
_BF16 = OneOf("dtype", (torch.bfloat16,))
_FP16 = OneOf("dtype", (torch.float16,))
_INTEGER = OneOf("activations", ("int8",))
_FLOATING = OneOf("quantization", (None, "fp8"))

_PRODUCTS = {
    "linear": Linear,
    "head_linear": HeadLinear,
    "experts": Experts,
    "ungated_experts": Experts,
}
_OPS: dict[str, tuple[type[Native], tuple[Limit, ...]]] = {
    **{op: (kind, (_HALF,)) for op, kind in _PRODUCTS.items()},
    "quantize": (Quantize, ()),
    "repack": (Repack, ()),
    "route": (Route, ()),
    "reweight": (Reweight, ()),
    "rms_norm": (RmsNorm, (_HALF,)),
    "rope": (Rope, (_HALF, MultipleOf("head_dim", 2))),
    "kv_write": (KvWrite, (_HALF,)),
    "attention": (Attention, (_HALF,)),
    "latent_write": (LatentWrite, (_HALF,)),
    "latent_attention": (LatentAttention, (_HALF,)),
    "short_conv": (ShortConv, (_HALF,)),
    "gate": (Gate, (_HALF,)),
    "add": (Add, (_HALF,)),
    "softcap": (Softcap, ()),
    "delta_rule": (DeltaRule, (_HALF,)),
    "selective_scan": (SelectiveScan, (_HALF,)),
    "sample": (Sample, (_HALF_OR_SINGLE, AtMost("vocab_size", MAX_VOCAB_SIZE))),
}

#: The file in csrc/ops/ of each op that shares one.
_HEADERS = {
    "head_linear": "linear",
    "ungated_experts": "experts",
    "latent_write": "kv_write",
    "latent_attention": "attention",
    **dict.fromkeys(("gate", "add", "softcap", "reweight"), "pointwise"),
}
#: The tiers that have only products, each with the products that it is for.
_VARIANTS: dict[str, tuple[Limit, ...]] = {
    **dict.fromkeys(("avx2_vnni", "avx512_vnni", "neon_dot", "neon_i8mm"), (_HALF, _INTEGER)),
    **dict.fromkeys(("avx512_bf16", "neon_bf16"), (_BF16, _FLOATING)),
    "amx": (_HALF,),
    "amx_fp16": (_FP16, _FLOATING),
}


def _sources(op: str, tier: Tier) -> tuple[Path, ...]:
    packing = "tier_products.cpp", "pack.cpp", "unpack.cpp", "isa/portable.h"
    own = tier.header, f"ops/{_HEADERS.get(op, op)}.h", "entry.h", "runtime.cpp", "team.cpp"
    names = *own, *(packing if op in _PRODUCTS else ("tier_ops.cpp",))
    return Path(inspect.getfile(_OPS[op][0])), *(CPU.csrc / name for name in names)


KERNELS = tuple(
    Kernel(
        op,
        tier.name.partition("_")[0],
        tier.name,
        partial(kind, tier=tier.name),
        device_type="cpu",
        features=tier.features,
        limits=_VARIANTS.get(tier.name, limits),
        invariant=True,
        priority=position,
        sources=_sources(op, tier),
    )
    for op, (kind, limits) in _OPS.items()
    for position, tier in enumerate(TIERS)
    if op in _PRODUCTS or tier.name not in _VARIANTS
)
