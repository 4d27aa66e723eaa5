"""Loads the CUDA library, which does not start CUDA, and describes a GPU with it."""

import ctypes
import functools
import json
from pathlib import Path

import torch

from ...registry import Device
from ..cpu.library import load
from . import build

_OLDEST_CAPABILITY = 8, 0
#: Of the kernel that needs the same GPUs as the library, but comes with torch.
CUBLAS_NAME = "cublas"


class Library:
    """A built library, or in `missing` why there is none."""

    def __init__(self, folder: Path) -> None:
        self.dll: ctypes.CDLL | None = None
        self.missing: str | None = None
        try:
            self.missing = json.loads((folder / build.REPORT).read_text()).get(build.NAME)
            self.dll = load(folder / build.LIBRARY, build.source_hash())
        except (OSError, json.JSONDecodeError) as error:
            self.missing = (
                self.missing or f"the CUDA library did not load ({error}); reinstall verikern"
            )
            return
        if self.dll is None:
            self.missing = "the CUDA library is older than its sources; reinstall verikern"


@functools.cache
def installed() -> Library:
    return Library(build.IN_PLACE)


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
    if reasons := "; ".join(filter(None, (why, installed().missing))):
        unavailable[build.NAME] = reasons
    return Device("cuda", name, unavailable=unavailable)


def why_no_gpu() -> str | None:
    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA"
    return None if torch.cuda.is_available() else "torch finds no NVIDIA GPU, or no driver for it"
