"""A verikern backend with one kernel: RMSNorm in NumPy. docs/plugins.md explains it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import verikern as vk


class RmsNorm:
    def __init__(self, spec: Any, device: torch.device) -> None:
        self.spec = spec

    def bind(
        self,
        x: Tensor,
        weight: Tensor,
        out: Tensor,
        residual: Tensor | None = None,
        scale: float = 1.0,
    ) -> Callable[[], None]:
        """The tensors' contents change between calls, so nothing is read until one."""

        def call() -> None:
            y = x.float().numpy()
            if residual is not None:
                y = np.add(residual.numpy(), np.float32(scale) * y, out=residual.numpy())
            mean_square = np.square(y).mean(-1, keepdims=True)
            out.copy_(torch.from_numpy(y / np.sqrt(mean_square + self.spec.eps) * weight.numpy()))

        return call


KERNELS = (
    vk.Kernel(
        op="rms_norm",
        backend="numpy",
        name="numpy",
        factory=RmsNorm,
        device_type="cpu",
        limits=(vk.OneOf("dtype", (torch.bfloat16, torch.float16)), vk.AtMost("width", 8192)),
        sources=(Path(__file__),),
        evidence="hardware",  # or the folder of its recorded runs
    ),
)
