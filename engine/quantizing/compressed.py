"""Quantized matrices and their settings, as compressed-tensors stores them."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...reference.formats.weight_codes import INT8
from ...reference.formats.weight_formats import QuantizedWeight, WeightFormat
from .targets import Target

_PACKED, _BYTES = "pack-quantized", "int-quantized"


def tensors(target: Target, rows: Sequence[QuantizedWeight]) -> dict[str, Tensor]:
    """Codes are unsigned, in int32 words. An embedding's are signed bytes instead, as transformers
    needs its `weight`, and a head that shares them has a copy of the scales.
    """
    codes, scales = torch.cat([one.codes for one in rows]), torch.cat([one.scales for one in rows])
    if names := target.shared:
        return {names[0]: codes.view(torch.int8)} | {f"{n}_scale": scales.clone() for n in names}
    name, shape = target.name, torch.tensor([len(codes), rows[0].in_features])
    codes = codes ^ 0x80 if target.format.code == INT8 else codes
    words = torch.nn.functional.pad(codes, (0, -codes.shape[1] % 4)).view(torch.int32)
    return {f"{name}_packed": words, f"{name}_scale": scales, f"{name}_shape": shape}


def settings(targets: Iterable[Target], others: str) -> dict[str, Any]:
    """The quantization_config. `others` matches tensors that are no part of the text model."""
    groups: dict[tuple[WeightFormat, str], list[str]] = {}
    # transformers reads all experts by the first group whose patterns have the word "experts".
    for name, format, _, shared in sorted(targets, key=lambda target: not target.routed):
        groups.setdefault((format, _BYTES if shared else _PACKED), []).extend(shared or [name])
    layouts = {layout for _, layout in groups}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": layouts.pop() if len(layouts) == 1 else "mixed-precision",
        "config_groups": {
            f"group_{i}": {"targets": _patterns(names), "format": layout, "weights": _of(format)}
            for i, ((format, layout), names) in enumerate(groups.items())
        },
        "ignore": [f"re:({others})$"] if others else [],
    }


def _of(format: WeightFormat) -> dict[str, Any]:
    return {
        "type": "int",
        "num_bits": format.code.bits,
        "symmetric": True,
        "strategy": "group" if format.group else "channel",
        "group_size": format.group or None,
    }


def _patterns(names: Iterable[str]) -> list[str]:
    """Of the modules, from their layer on: transformers renames what comes before that."""
    layers: dict[str, dict[str, None]] = {}
    patterns = []
    for module in (name.removesuffix(".weight") for name in names):
        if found := re.search(r"\blayers\.(\d+)\.(.+)", module):
            within = re.sub(r"\b\d+\b", r"\\d+", re.escape(found[2]))
            layers.setdefault(within, {})[found[1]] = None
        else:
            patterns.append(re.escape(module.rpartition(".")[2]))
    patterns += [rf"layers\.({'|'.join(numbers)})\.{within}" for within, numbers in layers.items()]
    return [rf"re:(.*\.)?{pattern}$" for pattern in patterns]
