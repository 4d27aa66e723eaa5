"""The RoPE scalings, and the table of cosines and sines that the op reads."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ...accelerated.tensors import upload
from ...registry import UnsupportedError
from ..checkpoint.settings import Settings, shown

Array = NDArray[np.float64]
_TRAINED = "original_max_position_embeddings"


@dataclass(frozen=True, eq=False)
class Rotary:
    #: Radians for each position, for each pair of a head's elements.
    frequencies: Array
    #: Multiplies the cosines and sines.
    amplitude: float
    max_positions: int
    #: What would give the model more positions, if it were implemented.
    limited_by: str | None = None
    #: A head's features, in the order that puts each pair half a head apart; () if they are so.
    order: tuple[int, ...] = ()


def with_one_rope(raw: dict[str, Any]) -> dict[str, Any]:
    """A config.json may have both RoPE's old keys and its new one; transformers would drop some."""
    old, new = raw.get("rope_scaling") or {}, raw.get("rope_parameters") or {}
    merged: dict[str, Any] = {}
    for values in ({"rope_theta": raw.get("rope_theta")}, new, old):
        settings = Settings(values, "rope_scaling" if values is old else "rope_parameters")
        for name in settings.names():
            key, value = "rope_type" if name == "type" else name, settings[name]
            if merged.get(key, "default") not in ("default", value) and value != "default":
                raise ValueError(f"RoPE's {key} is both {shown(merged[key])} and {shown(value)}")
            if value != "default" or key not in merged:
                merged[key] = value
    if not old and not new:
        return raw
    return {key: raw[key] for key in raw if key != "rope_scaling"} | {"rope_parameters": merged}


def read_rotary(values: dict[str, Any], head_dim: int, max_positions: int, partial: bool) -> Rotary:
    parameters = Settings(values, "rope_parameters")
    if (kind := parameters.get("rope_type")) not in _SCALINGS:
        raise UnsupportedError(
            f"RoPE scaling {shown(kind or list(values))} is not implemented; "
            f"these are: {', '.join(_SCALINGS)}"
        )
    if parameters.get("partial_rotary_factor", 1) != 1 or head_dim % 2:
        raise UnsupportedError("partial_rotary_factor, or an odd head_dim, is not implemented")
    with np.errstate(all="ignore"):
        plain = float(parameters["rope_theta"]) ** (-np.arange(0, head_dim, 2) / head_dim)
        rotary = _SCALINGS[kind](plain, parameters, max_positions)
    parameters.refuse_the_rest()
    if not (np.isfinite(rotary.frequencies) & (rotary.frequencies > 0)).all():
        raise ValueError(f"the RoPE parameters are out of range: {values}")
    return rotary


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
            exact = np.hstack([np.cos(angles), np.sin(angles)]) * self.rotary.amplitude
            upload(rows, torch.from_numpy(exact.astype(np.float32)))
            self._filled += len(rows)


def _unscaled(plain: Array, parameters: Settings, max_positions: int) -> Rotary:
    parameters.one_of("factor", 1)
    parameters.harmless(_TRAINED)
    return Rotary(plain, 1.0, max_positions)


def _dynamic(plain: Array, parameters: Settings, max_positions: int) -> Rotary:
    """Unscaled up to the trained length, where requests end.

    Beyond it, all of a step's angles depend on where the step ends. A result would then depend on
    how its prompt was chunked, which the invariance contract forbids.
    """
    parameters.harmless("factor")
    trained = min(max_positions, parameters.get(_TRAINED, max_positions))
    return Rotary(plain, 1.0, trained, limited_by="dynamic RoPE scaling")


def _linear(plain: Array, parameters: Settings, max_positions: int) -> Rotary:
    factor, trained = parameters["factor"], parameters.get(_TRAINED, max_positions)
    return Rotary(plain / factor, 1.0, max(max_positions, int(trained * factor)))


def _llama3(plain: Array, parameters: Settings, max_positions: int) -> Rotary:
    """Pairs that turn often within the trained length stay; slow ones are stretched."""
    turns = plain * parameters[_TRAINED] / math.tau
    low, high = parameters["low_freq_factor"], parameters["high_freq_factor"]
    kept = np.clip((turns - low) / (high - low), 0, 1)
    return Rotary(plain * (kept + (1 - kept) / parameters["factor"]), 1.0, max_positions)


def _yarn(plain: Array, parameters: Settings, max_positions: int) -> Rotary:
    """Like llama3, but blended by pair index, and with a gain that grows with the stretch."""
    trained = parameters[_TRAINED]
    factor = parameters.get("factor") or max_positions / trained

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
    above, below = parameters.get("mscale"), parameters.get("mscale_all_dim")
    usual = gain(above) / gain(below) if above and below else gain(1)
    # attn_factor is YaRN's own key, and multiplies the gain. attention_factor replaces the gain.
    amplitude = parameters.get("attention_factor", usual * parameters.get("attn_factor", 1))
    parameters.one_of("extrapolation_factor", 1)
    parameters.harmless("finetuned")
    frequencies = plain * (1 - stretched + stretched / factor)
    return Rotary(frequencies, amplitude, max(max_positions, int(trained * factor)))


_SCALINGS: dict[str, Callable[[Array, Settings, int], Rotary]] = {
    "default": _unscaled,
    "dynamic": _dynamic,
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
}
