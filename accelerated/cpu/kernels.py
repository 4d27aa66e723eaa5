"""The capabilities of the C++ kernels."""

from functools import partial

import torch

from ...registry import AtMost, Evidence, Kernel, Limit, MultipleOf, OneOf
from ..native.build import TIERS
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


#: The tiers that have only products: (tier, backend, the products that it is for, evidence).
_VARIANTS: tuple[tuple[str, str, tuple[Limit, ...], Evidence], ...] = (
    ("avx2_vnni", "avx2", (_HALF, _INTEGER), "hardware"),
    ("avx512_vnni", "avx512", (_HALF, _INTEGER), "hardware"),
    ("avx512_bf16", "avx512", (_BF16, _FLOATING), "hardware"),
    ("amx", "amx", (_HALF,), "emulated"),
    ("amx_fp16", "amx", (_FP16, _FLOATING), "emulated"),
)


def _kernel(
    op: str, tier: str, backend: str, limits: tuple[Limit, ...], evidence: Evidence
) -> Kernel:
    position = [t.name for t in TIERS].index(tier)
    return Kernel(
        op,
        backend,
        tier,
        partial(_OPS[op][0], tier=tier),
        device_type="cpu",
        features=TIERS[position].features,
        limits=limits,
        invariant=True,
        evidence=evidence,
        priority=position,
    )


KERNELS = (
    *(
        _kernel(op, tier, tier, limits, "hardware")
        for op, (_, limits) in _OPS.items()
        for tier in ("portable", "avx2", "avx512")
    ),
    *(_kernel(op, *variant) for op in _PRODUCTS for variant in _VARIANTS),
)
