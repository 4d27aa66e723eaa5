"""RoPE's frequencies, and the table of cosines and sines that the op reads."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray

from ...accelerated.tensors import upload

Array = NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class Rotary:
    #: Radians for each position, for each pair of a head's features. A pair may stay still.
    frequencies: Array
    #: Multiplies the cosines and sines of the pairs that turn.
    amplitude: float
    max_positions: int
    #: What would give the model more positions, if it were implemented.
    limited_by: str | None = None
    #: A head's features, in the order that puts each pair half a head apart; () if they are so.
    order: tuple[int, ...] = ()
    #: Longrope's other frequencies, and the greatest length that `frequencies` are for.
    longer: tuple[int, Array] | None = None
    #: With (beta, span), positions in the n-th span are also multiplied by 1 + beta ln(n).
    growth: tuple[float, int] = 0, 1

    def up_to(self, length: int) -> "Rotary":
        """Chosen once for a model's greatest length, so that no result depends on a step's."""
        if self.longer and length > self.longer[0]:
            return replace(self, frequencies=self.longer[1], longer=None)
        return self

    def still(self) -> "Rotary":
        """For a layer without RoPE."""
        return Rotary(np.zeros_like(self.frequencies), 1.0, self.max_positions)


class RotaryTable:
    """[positions, head_dim] of cosines then sines, filled only as far as it has been needed."""

    _ROWS_AT_ONCE = 1024

    def __init__(self, rotary: Rotary, positions: int, device: torch.device) -> None:
        self.rotary = rotary
        positions = max(positions, self._ROWS_AT_ONCE)  # calibration may need more than requests
        self._filled = 0
        self.data = torch.empty(
            positions, 2 * len(rotary.frequencies), dtype=torch.float32, device=device
        )

    def fill_to(self, end: int) -> None:
        while self._filled < end:
            rows = self.data[self._filled : self._filled + self._ROWS_AT_ONCE]
            # Angles are rounded to fp32, as they were when the models were trained.
            positions = np.arange(self._filled, self._filled + len(rows), dtype=np.float32)
            angles = np.outer(positions, self.rotary.frequencies.astype(np.float32)).astype(float)
            gain = np.where(self.rotary.frequencies > 0, self.rotary.amplitude, 1)
            beta, span = self.rotary.growth
            gain = gain * (1 + beta * np.log1p(positions.astype(float) // span))[:, None]
            exact = np.hstack([np.cos(angles) * gain, np.sin(angles) * gain])
            upload(rows, torch.from_numpy(exact.astype(np.float32)))
            self._filled += len(rows)
