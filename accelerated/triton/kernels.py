"""The capabilities of the Triton kernels. Triton itself is imported when one is first made."""

import importlib.util
import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ...reference.formats.kv_formats import KV_FORMATS
from ...reference.ops.attention import KvWriteSpec
from ...registry import AtMost, Device, Kernel, Limit, MultipleOf, OneOf, Spec
from ..sampling import MAX_VOCAB_SIZE
from .attention.shape import can_read, can_write

#: The name of each kernel's twin for CPU tensors, and of the feature that the twin needs.
INTERPRETER = "triton_interpreter"


def _make(path: str, spec: Any, device: torch.device) -> Any:
    module, name = path.rsplit(".", 1)
    return getattr(importlib.import_module(f".{module}", __package__), name)(spec, device)


def _module(path: str) -> tuple[Path]:
    return (Path(__file__).parent.joinpath(*path.split(".")[:-1]).with_suffix(".py"),)


_HALF = OneOf("dtype", (torch.bfloat16, torch.float16))
_FLOATS = OneOf("dtype", (torch.bfloat16, torch.float16, torch.float32))
_FORMATS = OneOf("format", tuple(name for name, found in KV_FORMATS.items() if can_read(found)))
_WRITTEN = OneOf("format", tuple(name for name, found in KV_FORMATS.items() if can_write(found)))
_HEAD_DIM = AtMost("head_dim", 512)
_LATENT = _HALF, AtMost("rank", 512), AtMost("rope_dim", 128)
_OPS: dict[str, tuple[str, tuple[Limit, ...]]] = {
    "sample": ("sample.launch.Sample", (_FLOATS, AtMost("vocab_size", MAX_VOCAB_SIZE))),
    # Not invariant: the batch decides how a decode is split, and whether a token is run as one.
    "attention": ("attention.launch.Attention", (_HALF, _FORMATS, _HEAD_DIM)),
    "kv_write": ("kv_write.KvWrite", (_HALF, _WRITTEN, _HEAD_DIM)),
    "latent_attention": ("attention.launch.LatentAttention", _LATENT),
    "latent_write": ("kv_write.LatentWrite", (_HALF,)),
    # Not invariant: the number of tokens picks the tile, and with it the order of a sum.
    "linear": ("linear.launch.Linear", (_FLOATS,)),
    "head_linear": ("linear.launch.HeadLinear", (_FLOATS,)),
    "experts": ("experts.launch.Experts", (_FLOATS,)),
    "ungated_experts": ("experts.launch.Experts", (_FLOATS,)),
    # A program holds a whole row in registers.
    "rms_norm": ("rms_norm.RmsNorm", (_HALF, AtMost("width", 16384))),
    "rope": ("rope.Rope", (_HALF, MultipleOf("head_dim", 2), _HEAD_DIM)),
    "gate": ("pointwise.Gate", (_HALF,)),
    "add": ("pointwise.Add", (_HALF,)),
    "softcap": ("pointwise.Softcap", ()),
    "reweight": ("pointwise.Reweight", ()),
    "route": ("route.Route", (AtMost("experts", 1024),)),
    # The loops over the taps are unrolled.
    "short_conv": ("short_conv.ShortConv", (_HALF, AtMost("taps", 8))),
    # A program holds a head's whole state in registers.
    "delta_rule": (
        "delta_rule.DeltaRule",
        (_HALF, AtMost("key_dim", 128), AtMost("value_dim", 128)),
    ),
    "selective_scan": (
        "selective_scan.SelectiveScan",
        (_HALF, AtMost("state_dim", 256), AtMost("head_dim", 128), AtMost("norm_width", 16384)),
    ),
}

KERNELS = tuple(
    Kernel(op, "triton", name, partial(_make, path), on, needs, limits, sources=_module(path))
    for op, (path, limits) in _OPS.items()
    for name, on, needs in (
        ("triton", "cuda", ()),
        (INTERPRETER, "cpu", (INTERPRETER,)),
    )
)


def leaves_writing(spec: Spec) -> bool:
    """Whether this is a KV write in a format that Triton only reads."""
    return isinstance(spec, KvWriteSpec) and not _WRITTEN.allows(spec.format)


def describe(device: Device) -> Device:
    """`device`, with what stands in the way of the Triton kernels."""
    if importlib.util.find_spec("triton") is None:
        reason = "triton is not installed; install verikern[gpu]"
        missing = dict.fromkeys(("triton", INTERPRETER), reason)
        return replace(device, unavailable={**device.unavailable, **missing})
    reason = "that is on only under TRITON_INTERPRET=1 and backend='triton'"
    return replace(device, blocked={**device.blocked, INTERPRETER: reason})


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def with_interpreter(device: Device) -> Device:
    """`device` for a caller who named this backend: the interpreter is far too slow for `auto`."""
    if device.type == "cpu" and interpreting():
        return replace(device, features=device.features | {INTERPRETER})
    return device
