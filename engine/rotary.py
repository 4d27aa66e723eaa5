"""The RoPE scalings, and the table of cosines and sines that the op reads."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..accelerated.tensors import upload
from ..registry import UnsupportedError

Array = NDArray[np.float64]
Parameters = dict[str, Any]


@dataclass(frozen=True)
class Rotary:
    #: Radians for each position, for each pair of a head's elements.
    frequencies: Array
    #: Multiplies the cosines and sines.
    amplitude: float
    max_positions: int


def read_rotary(parameters: Parameters, head_dim: int, max_positions: int) -> Rotary:
    kind = parameters.get("rope_type")
    if kind not in _SCALINGS:
        raise UnsupportedError(
            f"config.json: RoPE scaling {kind or list(parameters)!r} is not implemented; "
            f"these are: {', '.join(_SCALINGS)}"
        )
    if parameters.get("partial_rotary_factor", 1) != 1 or head_dim % 2:
        raise UnsupportedError(
            "config.json: partial_rotary_factor, or an odd head_dim, is not implemented"
        )
    with np.errstate(all="ignore"):
        plain = float(parameters["rope_theta"]) ** (-np.arange(0, head_dim, 2) / head_dim)
        rotary = _SCALINGS[kind](plain, parameters, max_positions)
    if not np.isfinite(rotary.frequencies).all():
        raise ValueError(f"the RoPE parameters are out of range: {parameters}")
    return rotary


class RotaryTable:
    """[positions, head_dim] of cosines then sines, filled only as far as it has been needed."""

    _ROWS_AT_ONCE = 1024

    def __init__(self, rotary: Rotary, positions: int, device: torch.device) -> None:
        self._rotary = rotary
        self._filled = 0
        self.data = torch.empty(
            positions, 2 * len(rotary.frequencies), dtype=torch.float32, device=device
        )

    def fill_to(self, end: int) -> None:
        while self._filled < end:
            rows = self.data[self._filled : self._filled + self._ROWS_AT_ONCE]
            # Angles are rounded to fp32, as they were when the models were trained.
            positions = np.arange(self._filled, self._filled + len(rows), dtype=np.float32)
            angles = np.outer(positions, self._rotary.frequencies.astype(np.float32)).astype(float)
            exact = np.hstack([np.cos(angles), np.sin(angles)]) * self._rotary.amplitude
            upload(rows, torch.from_numpy(exact.astype(np.float32)))
            self._filled += len(rows)


def _unscaled(plain: Array, parameters: Parameters, max_positions: int) -> Rotary:
    return Rotary(plain, 1.0, max_positions)


def _linear(plain: Array, parameters: Parameters, max_positions: int) -> Rotary:
    return Rotary(plain / parameters["factor"], 1.0, max_positions)


def _llama3(plain: Array, parameters: Parameters, max_positions: int) -> Rotary:
    """Pairs that turn often within the trained length stay; slow ones are stretched."""
    turns = plain * parameters["original_max_position_embeddings"] / math.tau
    low, high = parameters["low_freq_factor"], parameters["high_freq_factor"]
    kept = np.clip((turns - low) / (high - low), 0, 1)
    return Rotary(plain * (kept + (1 - kept) / parameters["factor"]), 1.0, max_positions)


def _yarn(plain: Array, parameters: Parameters, max_positions: int) -> Rotary:
    """Like llama3, but blended by pair index, and with a gain that grows with the stretch."""
    trained = parameters["original_max_position_embeddings"]
    factor = parameters["factor"] or max_positions / trained

    def pair_that_turns(times: float) -> float:
        return len(plain) * math.log(trained / (times * math.tau), parameters["rope_theta"])

    def gain(slope: float) -> float:
        return 1 + 0.1 * slope * math.log(max(factor, 1))

    first = pair_that_turns(parameters.get("beta_fast") or 32)
    last = pair_that_turns(parameters.get("beta_slow") or 1)
    if parameters.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(plain) - 1)
    stretched = np.clip((np.arange(len(plain)) - first) / (last - first or 0.001), 0, 1)
    if (amplitude := parameters.get("attention_factor")) is None:
        above, below = parameters.get("mscale"), parameters.get("mscale_all_dim")
        amplitude = gain(above) / gain(below) if above and below else gain(1)
    frequencies = plain * (1 - stretched + stretched / factor)
    return Rotary(frequencies, amplitude, max(max_positions, int(trained * factor)))


_SCALINGS: dict[str, Callable[[Array, Parameters, int], Rotary]] = {
    "default": _unscaled,
    "dynamic": _unscaled,  # it starts to scale only beyond max_positions, where requests end
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
}
