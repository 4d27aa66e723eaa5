"""Which format each of a model's weights is stored and kept in."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import torch

from ...reference.formats.weight_formats import WeightFormat, row_bytes
from ...registry import UnsupportedError
from ..models.common.config import ModelConfig
from ..models.common.weight_names import (
    EMBEDDING,
    EXPERT_ROLES,
    HEAD,
    Weight,
    unquantized_names,
    weights_of,
)
from .files import FLOATS, Entry
from .packings import Packing
from .quantization import Quantization

#: For each role, the field of the config that holds the format of its kernel.
_FIELDS = {
    "head": "head_format",
    "qkv": "qkv_format",
    "out": "out_format",
    **dict.fromkeys(EXPERT_ROLES, "experts_format"),
}
#: These are kept in the activations' dtype, however they are stored.
_DEQUANTIZED = "embedding", "router"
#: How the names of packed codes end.
_PACKED = "_proj.qweight", "_proj.weight_packed", "_proj_blocks"


def format_of(config: ModelConfig, weight: Weight) -> WeightFormat | None:
    """The format that the decoder keeps a tensor in."""
    owner = config if weight.layer is None else config.layers[weight.layer]
    return getattr(owner, _FIELDS[weight.role]) if weight.role in _FIELDS else None


def weight_bytes(config: ModelConfig, dtype: torch.dtype) -> int:
    return sum(
        math.prod(weight.shape[:-1]) * row_bytes(format_of(config, weight), dtype, weight.shape[-1])
        for weight in weights_of(config)
    )


def with_packings(config: ModelConfig, entries: Mapping[str, Entry] | None = None) -> ModelConfig:
    """The config with its checkpoint's formats: as `entries` has them, or as config.json says."""
    entries = entries or {}
    if not (quantization := config.quantization):
        if packed := next((name for name in entries if name.endswith(_PACKED)), None):
            raise ValueError(
                f"tensor {packed} is quantized, but config.json has no quantization_config "
                "that says how"
            )
        return replace(config, packings={})
    kernels: dict[tuple[int | None, str], dict[Weight, Packing | None]] = defaultdict(dict)
    for weight in weights_of(config, unquantized_names(entries)):
        if weight.role in _FIELDS or weight.role in _DEQUANTIZED:
            kernel = weight.layer, _FIELDS.get(weight.role, weight.role)
            kernels[kernel][weight] = _packing(quantization, weight, entries, config.dtype)
    packings: dict[str, Packing] = {}
    formats: dict[int | None, dict[str, WeightFormat | None]] = defaultdict(dict)
    for (layer, field), stored in kernels.items():
        # A kernel has one dtype for its scales, and fp32 holds each of the others exactly.
        if len({packing.scale_dtype for packing in stored.values() if packing}) > 1:
            stored = {w: p and replace(p, scale_dtype=torch.float32) for w, p in stored.items()}
        packings |= {weight.name: packing for weight, packing in stored.items() if packing}
        format = _shared_format(stored)
        if field not in _DEQUANTIZED:
            formats[layer][field] = format
    layers = (replace(layer, **formats[i]) for i, layer in enumerate(config.layers))  # type: ignore[arg-type]
    head_format = formats[None]["head_format"]
    return replace(config, layers=tuple(layers), head_format=head_format, packings=packings)


def _packing(
    quantization: Quantization,
    weight: Weight,
    entries: Mapping[str, Entry],
    dtype: torch.dtype | None,
) -> Packing | None:
    """Exporters differ on what they leave out without saying, so the files have the last word."""
    kind = "Experts" if len(weight.shape) == 3 else "Linear"
    kind = {EMBEDDING: "Embedding", HEAD: "Head"}.get(weight.name, kind)
    said = quantization.rule(weight.name.removesuffix(".weight"), kind)
    is_float = weight.name in entries and entries[weight.name].dtype in FLOATS
    if entries and (said or not is_float):
        for packing in filter(None, (said, *quantization.packings)):
            if scales := entries.get(packing.parts(weight.name, weight.shape)["scales"].name):
                return replace(packing, scale_dtype=FLOATS.get(scales.dtype, packing.scale_dtype))
    if is_float or not said:
        return None
    return said if said.scale_dtype else replace(said, scale_dtype=dtype)


def _shared_format(stored: Mapping[Weight, Packing | None]) -> WeightFormat | None:
    """The one format of the weights that a kernel takes."""
    examples: dict[WeightFormat | None, str] = {}
    for weight, packing in stored.items():
        try:
            examples.setdefault(packing.format(weight.shape[-1]) if packing else None, weight.name)
        except UnsupportedError as error:
            raise UnsupportedError(f"{weight.name}: {error}") from None
    if len(examples) > 1:
        one, other, *_ = (
            f"{name} is {f.name if f else 'unquantized'}" for f, name in examples.items()
        )
        raise UnsupportedError(
            f"{one}, but {other}; a layer's q, k and v, and its MLP or experts, each run as one "
            "kernel, and different formats within one are not implemented"
        )
    return next(iter(examples))
