"""The capabilities of the Triton kernels. Triton itself is imported when one is first made."""

import importlib.util
import os
from dataclasses import replace
from typing import Any

import torch

from ...reference.kv_formats import KV_FORMATS
from ...registry import AtMost, Device, Kernel, Limit, OneOf
from ..sampling import MAX_VOCAB_SIZE
from .attention_shape import can_read

#: The name of each kernel's twin for CPU tensors, and of the feature that the twin needs.
INTERPRETER = "triton_interpreter"


def _sample(spec: Any, device: torch.device) -> Any:
    from .sample import Sample

    return Sample(spec, device)


def _attention(spec: Any, device: torch.device) -> Any:
    from .attention import Attention

    return Attention(spec, device)


_HALF = OneOf("dtype", (torch.bfloat16, torch.float16))
_FLOATS = OneOf("dtype", (torch.bfloat16, torch.float16, torch.float32))
_FORMATS = OneOf("format", tuple(name for name, found in KV_FORMATS.items() if can_read(found)))
_OPS: dict[str, tuple[Any, tuple[Limit, ...]]] = {
    "sample": (_sample, (_FLOATS, AtMost("vocab_size", MAX_VOCAB_SIZE))),
    # Not invariant: the batch decides how a decode is split, and whether a token is run as one.
    "attention": (_attention, (_HALF, _FORMATS, AtMost("head_dim", 512))),
}

KERNELS = tuple(
    Kernel(op, "triton", name, factory, device_type, features, limits, evidence="emulated")
    for op, (factory, limits) in _OPS.items()
    for name, device_type, features in (
        ("triton", "cuda", ()),
        (INTERPRETER, "cpu", (INTERPRETER,)),
    )
)


def describe(device: Device) -> Device:
    """`device`, with what stands in the way of the Triton kernels."""
    if importlib.util.find_spec("triton") is None:
        reason = "triton is not installed; install verikern[gpu]"
        missing = dict.fromkeys(("triton", INTERPRETER), reason)
        return replace(device, unavailable={**device.unavailable, **missing})
    reason = "without a GPU, Triton runs only under TRITON_INTERPRET=1 and backend='triton'"
    return replace(device, blocked={**device.blocked, INTERPRETER: reason})


def with_interpreter(device: Device) -> Device:
    """`device` for a caller who named this backend: the interpreter is far too slow for `auto`."""
    if device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1":
        return replace(device, features=device.features | {INTERPRETER})
    return device
