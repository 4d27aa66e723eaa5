"""Checks that a checkpoint has each tensor that a model needs, and none that it would ignore."""

import re
from collections.abc import Collection, Container, Iterable
from typing import TYPE_CHECKING

from ...registry import UnsupportedError, warn_once
from .files import TensorFiles
from .packings import Part

if TYPE_CHECKING:
    from .safetensors import Stored

# RoPE's tables follow from the config, and reinforcement learning leaves a value head behind.
_HARMLESS = re.compile(r".*\.rotary_emb\.(inv_freq|cos_cached|sin_cached)|v_head\..*")
# Below a module that the model has. They say how the writer's kernels round its activations.
_ACTIVATION_SCALES = re.compile(r"[._]((input|output)_(scale|zero_point)|activation_scale)$")
# The same for attention's queries and probabilities, and the zero points of a symmetric cache.
_ATTENTION_SCALES = re.compile(r"\.self_attn\.(attn\.)?((q|prob)_scale|[qkv]_zero_point)$")
# Some exporters write these even where the model has none, and fill them with zeros.
_PLACEHOLDERS = re.compile(r"\.(bias|weight_zero_point)$")


def check_inventory(
    files: TensorFiles, needed: Collection["Stored"], spare: Collection[str], model_type: str
) -> None:
    """Checks names, shapes and dtypes. The `spare` tensors may be there or not."""
    parts = [part for tensor in needed for part in tensor.parts]
    if missing := [part.name for part in parts if part.name not in files.entries]:
        raise ValueError(f"{files.name} lacks {listed(missing)}")
    for part in parts:
        _check(part, files)
    used = {*spare, *(part.name for part in parts)}
    for tensor in needed:
        if tensor.packing:
            used.update(tensor.packing.check_extras(files, tensor.name, tensor.shape))
    modules = {name.removesuffix(".weight") for name in (*spare, *(one.name for one in needed))}
    if unused := _that_matter(files, modules, (name for name in files.entries if name not in used)):
        raise UnsupportedError(
            f"{files.name} has {listed(unused)}, which the {model_type} of its config.json does "
            "not use, so it is some other model"
        )


def _check(part: Part, files: TensorFiles) -> None:
    entry = files.entries[part.name]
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


def _that_matter(files: TensorFiles, modules: Container[str], names: Iterable[str]) -> list[str]:
    def is_a_modules(ending: re.Pattern[str], name: str) -> bool:
        return (match := ending.search(name)) is not None and name[: match.start()] in modules

    found = []
    for name in names:
        if is_a_modules(_ACTIVATION_SCALES, name) or _ATTENTION_SCALES.search(name):
            warn_once(
                f"{files.name} has static activation scales, which are not used: fp8 weights "
                "keep activations in 16 bits, and the others scale each block as it comes."
            )
        elif not _HARMLESS.fullmatch(name) and (
            not is_a_modules(_PLACEHOLDERS, name) or files.read(name).float().any()
        ):
            found.append(name)
    return found


def listed(names: list[str]) -> str:
    shown = 4
    more = f" and {len(names) - shown} more" if len(names) > shown else ""
    return f"the tensor{'s' * (len(names) > 1)} {', '.join(names[:shown])}{more}"
