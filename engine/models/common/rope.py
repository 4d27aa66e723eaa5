"""RoPE's settings in config.json, and its scalings."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ....registry import UnsupportedError
from ...blocks.rotary import Array, Rotary
from ...checkpoint.settings import Settings, shown

_TRAINED = "original_max_position_embeddings"


def with_one_rope(raw: dict[str, Any]) -> dict[str, Any]:
    """A config.json may have both RoPE's old keys and its new one; transformers would drop some."""
    old, new = raw.get("rope_scaling") or {}, raw.get("rope_parameters") or {}
    if "full_attention" in new or raw["model_type"].startswith("gemma"):
        return raw  # each type of layer has its own, which the family's class sorts out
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
    part = 1 if kind == "proportional" else parameters.get("partial_rotary_factor", 1)
    if part != 1 and not partial:
        raise UnsupportedError("partial_rotary_factor is not implemented for this model_type")
    if not 0 < (turned := int(head_dim * part)) <= head_dim:
        raise ValueError(f"partial_rotary_factor must be above 0 and at most 1, not {shown(part)}")
    if head_dim % 2 or turned % 2:
        raise UnsupportedError("an odd head_dim, or an odd part of it for RoPE, is not implemented")
    with np.errstate(all="ignore"):
        plain = float(parameters["rope_theta"]) ** (-np.arange(0, turned, 2) / turned)
        rotary = _SCALINGS[kind](plain, parameters, max_positions)
    parameters.refuse_the_rest()
    every = np.concatenate([rotary.frequencies, rotary.up_to(max_positions).frequencies])
    if not (np.isfinite(every) & ((every > 0) | (every == 0) & (kind == "proportional"))).all():
        raise ValueError(f"the RoPE parameters are out of range: {shown(values)}")
    return rotary if turned == head_dim else _with_still_pairs(rotary, head_dim)


def _with_still_pairs(rotary: Rotary, head_dim: int) -> Rotary:
    """The op turns whole heads, so the features after those that turn become pairs that do not."""
    pairs = len(rotary.frequencies)
    still, rest = head_dim // 2 - pairs, range(2 * pairs, head_dim)
    return replace(
        rotary,
        frequencies=np.pad(rotary.frequencies, (0, still)),
        longer=rotary.longer and (rotary.longer[0], np.pad(rotary.longer[1], (0, still))),
        order=(*range(pairs), *rest[:still], *range(pairs, 2 * pairs), *rest[still:]),
    )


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


def _proportional(plain: Array, parameters: Settings, max_positions: int) -> Rotary:
    """Only the fastest pairs turn. Unlike in partial RoPE, they are as they would be among all."""
    if not 0 <= (part := parameters.get("partial_rotary_factor", 1)) <= 1:
        raise ValueError(f"partial_rotary_factor must be from 0 to 1, not {shown(part)}")
    turns = np.arange(len(plain)) < int(part * len(plain))
    return Rotary(plain * turns / parameters.get("factor", 1), 1.0, max_positions)


def _llama3(plain: Array, parameters: Settings, max_positions: int) -> Rotary:
    """Pairs that turn often within the trained length stay; slow ones are stretched."""
    turns = plain * parameters[_TRAINED] / math.tau
    low, high = parameters["low_freq_factor"], parameters["high_freq_factor"]
    kept = np.clip((turns - low) / (high - low), 0, 1)
    return Rotary(plain * (kept + (1 - kept) / parameters["factor"]), 1.0, max_positions)


def _longrope(plain: Array, parameters: Settings, max_positions: int) -> Rotary:
    """A stretch for each pair: one list within the trained length, and another beyond it."""
    trained = parameters[_TRAINED]
    factor = parameters.get("factor") or max_positions / trained
    usual = math.sqrt(1 + math.log(max(factor, 1)) / math.log(trained))
    short, long = (np.array(parameters[key], float) for key in ("short_factor", "long_factor"))
    if short.shape != plain.shape or long.shape != plain.shape:
        raise ValueError(f"short_factor and long_factor must each have {len(plain)} numbers")
    parameters.harmless("type")  # its older name, which Phi-3's config class leaves behind
    amplitude = parameters.get("attention_factor", usual)
    return Rotary(plain / short, amplitude, max_positions, longer=(trained, plain / long))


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
    "longrope": _longrope,
    "proportional": _proportional,
    "yarn": _yarn,
}
