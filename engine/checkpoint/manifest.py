"""The check of a checkpoint's tensors against its config, and the KV scales among them."""

import math
import re
from collections.abc import Container, Iterable
from dataclasses import replace

import torch

from ...registry import UnsupportedError, warn_once
from ..models.common.config import ModelConfig
from ..models.common.weight_names import EMBEDDING, HEAD, Weight, unquantized_names, weights_of
from .files import FLOATS, Checkpoint
from .packings import Part
from .stored_formats import with_packings

# Below a module that the model has. They say how the writer's kernels round its activations.
_ACTIVATION_SCALES = re.compile(r"[._]((input|output)_(scale|zero_point)|activation_scale)$")
# The same for attention's queries and probabilities, and the zero points of a symmetric cache.
_ATTENTION_SCALES = re.compile(r"\.self_attn\.(attn\.)?((q|prob)_scale|[qkv]_zero_point)$")
# Some exporters write these even where the model has none, and fill them with zeros.
_PLACEHOLDERS = re.compile(r"\.(bias|weight_zero_point)$")
# Below self_attn, as different exporters name the scales of the key and the value.
_KV_SCALES = (
    ("k_scale", "v_scale"),
    ("attn.k_scale", "attn.v_scale"),
    ("k_proj.k_scale", "v_proj.v_scale"),
    ("kv_scale", "kv_scale"),
)


def reconcile(config: ModelConfig, checkpoint: Checkpoint) -> ModelConfig:
    """Checks names, shapes and dtypes, and returns the config with what only the files can say."""
    entries, present = checkpoint.entries, unquantized_names(checkpoint.entries)
    both_tables = EMBEDDING in present and HEAD in present
    if config.tied and both_tables and not _same(checkpoint, EMBEDDING, HEAD):
        warn_once(f"{checkpoint.name} ties its embeddings, but its {HEAD} differs, and is used.")
        config = replace(config, tied=False)
    config = with_packings(config, entries)
    weights, packings = list(weights_of(config, present)), config.packings or {}
    parts = [part for weight in weights for part in _parts(config, weight)]
    if missing := [part.name for part in parts if part.name not in entries]:
        raise ValueError(f"{checkpoint.name} lacks {_listed(missing)}")
    for part in parts:
        _check(part, checkpoint)
    used = {part.name for part in parts} | ({HEAD} if config.tied else set())
    for weight in weights:
        if packing := packings.get(weight.name):
            used.update(packing.check_extras(checkpoint, weight.name, weight.shape))
    used.update(*(_kv_scale_names(checkpoint, layer) for layer in range(len(config.layers))))
    modules = {name.removesuffix(".weight") for name in (HEAD, *(w.name for w in weights))}
    _refuse_unused(config, checkpoint, modules, (name for name in entries if name not in used))
    if config.quantization and not packings:
        warn_once(
            f"{checkpoint.name} has a quantization_config, but no quantized tensors, and runs "
            "unquantized; without that entry in config.json, quantization= can convert it."
        )
    plain = next(weight.name for weight in weights if weight.name not in packings)
    return replace(config, dtype=config.dtype or FLOATS[entries[plain].dtype])


def _parts(config: ModelConfig, weight: Weight) -> Iterable[Part]:
    if packing := (config.packings or {}).get(weight.name):
        return packing.parts(weight.name, weight.shape).values()
    shape = weight.shape
    stored = (*shape[:-2], shape[-1], shape[-2]) if weight.transposed else shape
    return [Part(weight.name, stored, tuple(FLOATS))]


def _check(part: Part, checkpoint: Checkpoint) -> None:
    entry = checkpoint.entries[part.name]
    if entry.dtype not in part.dtypes:
        raise UnsupportedError(
            f"tensor {part.name} is {entry.dtype}; with this config.json, only "
            f"{', '.join(part.dtypes)} is read"
        )
    if not part.fits(entry.shape):
        raise ValueError(
            f"tensor {part.name} has shape {list(entry.shape)}, "
            f"but config.json calls for {list(part.shape)}"
        )


def _refuse_unused(
    config: ModelConfig, checkpoint: Checkpoint, modules: Container[str], names: Iterable[str]
) -> None:
    def is_a_modules(ending: re.Pattern[str], name: str) -> bool:
        return (match := ending.search(name)) is not None and name[: match.start()] in modules

    unused = []
    for name in names:
        if is_a_modules(_ACTIVATION_SCALES, name) or _ATTENTION_SCALES.search(name):
            warn_once(
                f"{checkpoint.name} has static activation scales, which are not used: int8 and "
                "int4 weights scale each block of activations as it comes, and fp8 keeps 16 bits."
            )
        elif not re.fullmatch(config.family.harmless_tensors, name) and (
            not is_a_modules(_PLACEHOLDERS, name) or checkpoint.read(name).float().any()
        ):
            unused.append(name)
    if unused:
        raise UnsupportedError(
            f"{checkpoint.name} has {_listed(unused)}, which the {config.model_type} of its "
            "config.json does not use, so it is some other model"
        )


def kv_scales(checkpoint: Checkpoint, layer: int) -> tuple[float, float] | None:
    """The fp8 scales of a layer's keys and values, if the checkpoint ships them."""
    scales = []
    for name in _kv_scale_names(checkpoint, layer):
        if name not in checkpoint.entries:
            raise ValueError(f"{checkpoint.name} lacks the tensor {name}, though it has its twin")
        if math.prod(checkpoint.entries[name].shape) != 1:
            raise UnsupportedError(f"tensor {name}: only one KV scale for a layer is implemented")
        scales.append(float(checkpoint.read(name).float()))
        if not 1e-30 < scales[-1] < 1e30:
            raise ValueError(f"tensor {name} must be a positive scale, not {scales[-1]}")
    return (scales[0], scales[1]) if scales else None


def _kv_scale_names(checkpoint: Checkpoint, layer: int) -> list[str]:
    pairs = ([f"model.layers.{layer}.self_attn.{name}" for name in pair] for pair in _KV_SCALES)
    return next((pair for pair in pairs if any(name in checkpoint.entries for name in pair)), [])


def _same(checkpoint: Checkpoint, one: str, other: str) -> bool:
    """Whether both are unquantized matrices, and equal."""
    entries = [checkpoint.entries.get(name) for name in (one, other)]
    shapes = [entry.shape if entry and entry.dtype in FLOATS else () for entry in entries]
    if shapes[0] != shapes[1] or len(shapes[0]) != 2 or 0 in shapes[0]:
        return False
    slabs = zip(checkpoint.slabs(one), checkpoint.slabs(other), strict=True)
    return all(torch.equal(a, b) for (_, a), (_, b) in slabs)


def _listed(names: list[str]) -> str:
    shown = 4
    more = f" and {len(names) - shown} more" if len(names) > shown else ""
    return f"the tensor{'s' * (len(names) > 1)} {', '.join(names[:shown])}{more}"
