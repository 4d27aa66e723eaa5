"""Describes a GPU."""

import torch

from ...registry import Device
from ..native import build, library

_OLDEST_CAPABILITY = 8, 0
#: Of the kernel that needs the same GPUs as the library, but comes with torch.
CUBLAS_NAME = "cublas"


def describe_gpu(device: torch.device) -> Device:
    """With all that stands in the way of the CUDA kernels. Triton's need such a GPU too."""
    name, why = "", why_no_gpu()
    if not why:
        name = torch.cuda.get_device_name(device)
        if (capability := torch.cuda.get_device_capability(device)) < _OLDEST_CAPABILITY:
            why = "it needs compute capability {}.{}, and this GPU has {}.{}".format(
                *_OLDEST_CAPABILITY, *capability
            )
    unavailable = dict.fromkeys(("triton", CUBLAS_NAME), why) if why else {}
    missing = library.installed(build.CUDA).missing.get(build.CUDA.name)
    if reasons := "; ".join(filter(None, (why, missing))):
        unavailable[build.CUDA.name] = reasons
    return Device("cuda", name, unavailable=unavailable)


def why_no_gpu() -> str | None:
    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA"
    return None if torch.cuda.is_available() else "torch finds no NVIDIA GPU, or no driver for it"
