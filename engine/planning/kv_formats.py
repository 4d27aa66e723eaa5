"""Which format each layer's keys and values are kept in."""

from collections.abc import Iterable, Mapping
from numbers import Integral

from ...reference.formats.kv_codecs import Fp8
from ...reference.formats.kv_formats import KvFormat, kv_format
from ...registry import warn_once
from ..cache.states import KvState
from ..checkpoint.checkpoint import Checkpoint
from ..models.common.description import Description
from .options import Options, SkipLayers

_SLIDES = {"sliding_window": True, "sliding_attention": True, "full_attention": False}


def kv_formats(
    states: Mapping[int, KvState], model: Description, options: Options, checkpoint: Checkpoint
) -> dict[int, KvFormat]:
    """By layer, for those of `states` that are not skipped."""
    chosen, skip = kv_format(options.kv_cache_dtype), options.kv_cache_dtype_skip_layers
    skipped = _skipped(states, model.layers, chosen, skip)
    # A layer that reads another's cache is exact only if that one is.
    skipped |= {
        b.borrows_from for b in model.blocks if b.layer in skipped and b.borrows_from is not None
    }
    if not chosen.quantized:
        return {}
    for state in states.values():
        state.in_format(chosen)  # which may refuse it, whatever is skipped
    scales = {layer: checkpoint.kv_scales(state.scales_at) for layer, state in states.items()}
    takes_scales = any(isinstance(codec, Fp8) for codec in (chosen.key, chosen.value))
    # Where only some layers have scales, the others were not meant to be quantized.
    unscaled = [layer for layer in states if not scales[layer] and layer not in skipped]
    if takes_scales and any(scales.values()) and unscaled:
        lacks = f"{checkpoint.name} has KV scales, but not {states[unscaled[0]].scales_at}.k_scale"
        if skip is not None:
            raise ValueError(f"{lacks}; add {unscaled} to kv_cache_dtype_skip_layers")
        warn_once(f"{lacks}, so the layers {unscaled} keep the model's dtype, not {chosen.name}.")
        skipped.update(unscaled)
    kept = ((layer, own) for layer, own in scales.items() if layer not in skipped)
    return {layer: chosen.scaled(*own) if own else chosen for layer, own in kept}


def _skipped(
    states: Mapping[int, KvState], layers: int, format: KvFormat, skip: SkipLayers
) -> set[int]:
    if skip is None:
        fragile, attending = format.fragile_layers, list(states)
        return {*attending[:fragile], *attending[::-1][:fragile]}
    skipped: set[int] = set()
    # An array or a tensor may have no dimensions, and a tensor's elements are not integers.
    given = skip.tolist() if hasattr(skip, "tolist") else skip
    items: Iterable[object]
    items = [given] if isinstance(given, str) or not isinstance(given, Iterable) else given
    for item in items:
        index = int(item) if isinstance(item, str) and item.isdecimal() else item
        if isinstance(index, str) and index in _SLIDES:
            skipped.update(i for i, state in states.items() if bool(state.window) == _SLIDES[index])
        elif not isinstance(index, bool) and isinstance(index, Integral) and index in range(layers):
            skipped.add(int(index))
        else:
            raise ValueError(
                f"kv_cache_dtype_skip_layers has {item!r}; choose from the layers 0 to "
                f"{layers - 1}, sliding_window and full_attention"
            )
    return skipped
