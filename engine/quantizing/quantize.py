"""From an unquantized model to a compressed-tensors checkpoint. The quick checks come first."""

import json
import logging
import math
import os
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ...registry import UnsupportedError, warn_once
from ...registry.kernel import show
from ..blocks.parts import bytes_of
from ..checkpoint.files import TensorFiles
from ..checkpoint.quantization import GGUF
from ..checkpoint.safetensors import Safetensors
from ..checkpoint.source import Source
from ..loading.model import Model
from ..metrics.progress import Progress
from ..planning.options import Options
from ..planning.plan import Plan, size
from . import compressed
from .calibrated import rounded_blocks
from .folder import Shards, new_folder
from .samples import WINDOW, calibration_windows
from .targets import Targets, plan_targets

_logger = logging.getLogger("verikern")
_COPIED = """
    tokenizer.json tokenizer_config.json tokenizer.model vocab.json merges.txt added_tokens.json
    special_tokens_map.json chat_template.jinja chat_template.json generation_config.json
    preprocessor_config.json processor_config.json video_preprocessor_config.json
    LICENSE LICENSE.txt LICENSE.md NOTICE
"""


def opened(name: str | os.PathLike[str], revision: str | None = None) -> Model:
    """On the CPU, and in 16 bits as the quantized kernels' activations are."""
    options = Options(device="cpu", revision=revision, max_model_len=WINDOW)
    model = Model(name, options)
    if model.plan.dtype == torch.float32:
        return Model(name, replace(options, dtype="bfloat16"))
    return model


def quantize(
    name: str, folder: Path, text: Path | None = None, revision: str | None = None
) -> None:
    """Calibrates on `text`, or else on ours."""
    model = opened(name, revision)
    description = model.plan.description
    if any(tensor.format for tensor in model.plan.weights.tensors):
        raise ValueError(f"{name} is already quantized; name the model that it was made from")
    if "compressed-tensors" not in description.quant_methods:
        raise UnsupportedError(
            f"compressed-tensors is not implemented for {description.model_type}; "
            "--quantization converts its weights as they load"
        )
    if model.file_format == GGUF:
        raise UnsupportedError(
            f"{name} is GGUF, and only safetensors are calibrated; name the model that it was "
            "made from"
        )
    source = Source(name, revision)
    with new_folder(folder) as draft:
        windows = calibration_windows(model.prompts(), text)
        for file in _COPIED.split():
            if found := source.find(file):
                shutil.copyfile(found, draft / file)
        checkpoint, plan = model.fetch(), model.plan
        assert isinstance(checkpoint, Safetensors) and checkpoint.files
        files = checkpoint.files
        targets = plan_targets(plan)
        kept = _kept(plan, files, targets)
        _check_room(draft, plan, files, targets, kept)
        _warn_of_lost_experts(description.model_type, targets)
        _logger.info(f"Calibrating {name} on {sum(map(len, windows)):,} tokens")
        shards = Shards(draft)
        total = sum(one.size for one in plan.blocks)
        with Progress("Quantizing", total, "weights", shown=True, unit_scale=True) as progress:
            for done, rounded in rounded_blocks(model, windows, targets):
                for target, rows in rounded.items():
                    shards.add(compressed.tensors(target, rows))
                progress.update(done)
        for tensor in kept:
            shards.add({tensor: files.read(tensor).clone()})
        shards.finish()
        _write_config(draft, source.read_json("config.json"), plan, targets)


def _kept(plan: Plan, files: TensorFiles, targets: Targets) -> list[str]:
    """The tensors that are copied. They include any, such as a vision tower's, that never run."""
    replaced = {plan.weights.found[key].tensor.name for key in targets}
    replaced.update(*(target.shared for target in targets.values()))
    return [name for name in files.entries if name not in replaced]


def _check_room(
    folder: Path, plan: Plan, files: TensorFiles, targets: Targets, kept: list[str]
) -> None:
    parts = (part for one in plan.blocks for part in one.parts.values())
    params = [param for part in parts for param in part.params() if param.key in targets]
    needed = bytes_of(params, {key: one.format for key, one in targets.items()}, plan.dtype)
    needed += sum(math.prod(files.entries[name].shape) for name in kept) * plan.dtype.itemsize
    if needed > (free := shutil.disk_usage(folder).free):
        raise OSError(f"the checkpoint needs {size(needed)}, and {folder.parent} has {size(free)}")


def _warn_of_lost_experts(model_type: str, targets: Targets) -> None:
    """transformers stacks a layer's experts, and knows how to for only some families."""
    if not any(target.routed for target in targets.values()):
        return
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping  # slow

    known = get_checkpoint_conversion_mapping(model_type) or ()
    if not any("experts.*" in pattern for one in known for pattern in one.source_patterns):
        warn_once(
            f"transformers does not find the quantized experts of a {model_type}, and makes up "
            "random ones, until it is told their names; docs/quantization.md shows how."
        )


def _write_config(folder: Path, config: dict[str, Any], plan: Plan, targets: Targets) -> None:
    is_tied = any(len(target.shared) > 1 for target in targets.values())
    for own in filter(None, (config, config.get("text_config"))):
        own.pop("torch_dtype", None)
        own["dtype"] = show(plan.dtype)
        if plan.description.vocabulary.tied and not is_tied:  # its head differed after all
            own["tie_word_embeddings"] = False
    others = plan.description.harmless_tensors
    config["quantization_config"] = compressed.settings(targets.values(), others)
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
