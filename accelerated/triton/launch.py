"""A launch whose grid and arguments are fixed when it is bound."""

from collections.abc import Callable
from typing import Any

import torch

from .interpreter_safe import launching_on


class Bindable:
    """The base of an op that is one launch, with no weights and no scratch."""

    def __init__(self, spec: Any, device: torch.device) -> None:
        self.spec = spec
        self._device = torch.empty(0, device=device).device  # with its index

    def _launch(
        self, kernel: Any, programs: int, *arguments: Any, warps: int
    ) -> Callable[[], None]:
        def call() -> None:
            if programs:
                with launching_on(self._device):
                    kernel[(programs,)](*arguments, num_warps=warps, enable_fp_fusion=True)

        return call
