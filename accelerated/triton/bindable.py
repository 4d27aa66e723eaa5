"""A launch whose grid and arguments are fixed when it is bound."""

from collections.abc import Callable
from typing import Any

import torch
from triton import next_power_of_2

from .interpreter_safe import launching_on

WARP_ELEMENTS = 256  # 16 bytes of bf16 for each thread
_MOST_WARPS = 16


def tile_for(width: int, elements: int) -> tuple[int, int, int]:
    """The rows, columns and warps of a program that takes whole rows, and `elements` or more."""
    columns = next_power_of_2(max(width, 1))
    height = max(1, elements // columns)
    return height, columns, min(max(1, height * columns // WARP_ELEMENTS), _MOST_WARPS)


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
