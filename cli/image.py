"""Makes one image. Whatever can be refused is refused before the weights load."""

import contextlib
import inspect
import io
import itertools
import math
import os
import secrets
import sys
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..diffusion import DenoisingStage, step_cache
from ..diffusion.extra import require
from ..diffusion.saved import SavedPipeline
from ..engine.planning.options import Options
from ..registry import UnsupportedError, thread_count, warn_once
from .shared import print_json

_PIPELINE_FLAGS = (
    "negative_prompt",
    "height",
    "width",
    "num_inference_steps",
    "guidance_scale",
    "true_cfg_scale",
)
_IMAGENET_CLASSES = 1000
_PIXELS_PER_TOKEN = 16  # along a side, in Flux and QwenImage


def run(args: Namespace) -> None:
    require("diffusers")
    cache_dit = step_cache.requested(False, args.cache_dit)
    if cache_dit and not args.breakable_cuda_graph:
        require("cache-dit")
    named = None if args.output is None else Path(args.output).expanduser()
    image_format = _check_output(named or next(_free_names()))
    options = Options(device=args.device, dtype=args.dtype)
    device, dtype = _device(args.device), options.resolve_dtype(None)
    seed = secrets.randbits(32) if args.seed is None else args.seed
    if not 0 <= seed < 2**64:
        raise ValueError(f"--seed must be from 0 to 2**64 - 1, not {seed}")
    saved = SavedPipeline(args.model)
    request = _condition(args.prompt, saved) | _flags(args, saved)

    torch.set_num_threads(thread_count())
    pipeline = saved.load(device, None if args.dtype == "auto" else dtype)
    pipeline.set_progress_bar_config(desc="Denoising", unit="step")
    stage = DenoisingStage(pipeline, breakable_cuda_graph=args.breakable_cuda_graph)
    generator = torch.Generator().manual_seed(seed)  # on the CPU: the same noise on any device
    image = _draw(stage, device, **request, generator=generator, cache_dit=cache_dit)
    image.save(encoded := io.BytesIO(), image_format)
    output = _write(encoded.getvalue(), named)

    assert stage.stats
    if args.json:
        size = {"width": image.width, "height": image.height}
        print_json({"output": str(output), **size, "seed": seed, **asdict(stage.stats)})
    else:
        print(output)
    steps = f"{stage.stats.computed_steps} computed, {stage.stats.skipped_steps} skipped"
    print(f"steps: {steps}; seed: {seed}", file=sys.stderr)


def _draw(stage: DenoisingStage, device: torch.device, **request: Any) -> Any:
    try:
        pixels = stage(**request, output_type="np").images
    except RuntimeError as error:
        # The CPU's allocator has no error type of its own.
        if isinstance(error, torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error):
            raise MemoryError(f"{device} ran out of memory; try a smaller image") from None
        raise
    if np.isnan(pixels).any():  # it would be saved as black
        narrow = stage.pipeline.transformer.dtype == torch.float16
        cause = "float16 may overflow; try --dtype bfloat16" if narrow else "check the weights"
        raise ValueError(f"the image is NaN; {cause}")
    return stage.pipeline.numpy_to_pil(pixels)[0]


def _check_output(path: Path) -> str:
    """Returns the format that its suffix names, and leaves the path as it was."""
    from PIL import Image

    try:
        image_format = Image.registered_extensions()[path.suffix.lower()]
        Image.new("RGB", (16, 16)).save(io.BytesIO(), image_format)
    except (KeyError, OSError, ValueError):
        raise ValueError(f"cannot write {path}: it must end in .png, .jpg or the like") from None
    try:
        try:
            os.close(os.open(path, os.O_WRONLY))
        except FileNotFoundError:
            # Not by making the file, which another command may be about to write.
            tempfile.TemporaryFile(dir=path.resolve().parent).close()
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror}") from None
    return image_format


def _free_names() -> Iterator[Path]:
    names = (f"out-{number}.png" if number > 1 else "out.png" for number in itertools.count(1))
    return (Path(name) for name in names if not os.path.lexists(name))


def _write(content: bytes, named: Path | None) -> Path:
    """Only a file that the user named is replaced."""
    if named:
        named.write_bytes(content)
        return named
    while True:
        path = next(_free_names())
        with contextlib.suppress(FileExistsError), path.open("xb") as file:
            file.write(content)
            return path


def _device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= (gpus := torch.cuda.device_count()):
        raise UnsupportedError(f"there is no {name} here: torch sees {gpus} GPUs")
    return device


def _condition(prompt: str, saved: SavedPipeline) -> dict[str, Any]:
    """A pipeline that reads no text takes a class, by its name or its number."""
    if not prompt.strip():
        raise ValueError("the prompt is empty")
    if saved.family.padder:
        return {"prompt": prompt}
    labels = {
        name.strip().lower(): int(number)
        for number, names in (saved.index.get("id2label") or {}).items()
        for name in names.split(",")
    }
    label = int(prompt) if prompt.isdecimal() else labels.get(prompt.strip().lower())
    if label is None or label >= _IMAGENET_CLASSES:
        named = f", or a name such as {next(iter(labels))!r}" if labels else ""
        raise ValueError(
            f"{saved.name} draws a class and reads no text; the prompt must be a number "
            f"from 0 to {_IMAGENET_CLASSES - 1}{named}"
        )
    return {"class_labels": [label]}


def _flags(args: Namespace, saved: SavedPipeline) -> dict[str, Any]:
    given = {name: getattr(args, name) for name in _PIPELINE_FLAGS if name in args}
    kind = saved.pipeline_class()
    accepted = inspect.signature(kind.__call__).parameters
    for name, value in given.items():
        flag = f"--{name.replace('_', '-')}"
        if name not in accepted:
            raise ValueError(f"{kind.__name__} does not take {flag}")
        if isinstance(value, int) and value < 1:
            raise ValueError(f"{flag} must be at least 1, not {value}")
        if name in ("height", "width") and value % _PIXELS_PER_TOKEN:
            raise ValueError(f"{flag} must be a multiple of {_PIXELS_PER_TOKEN}, not {value}")
        if isinstance(value, float) and not math.isfinite(value):
            raise ValueError(f"{flag} must be finite, not {value}")
    if "negative_prompt" in given and (
        given.get("true_cfg_scale", accepted["true_cfg_scale"].default) <= 1
    ):
        raise ValueError("--negative-prompt has no effect unless --true-cfg-scale is above 1")
    if given.get("true_cfg_scale", 1) > 1 and "negative_prompt" not in given:
        warn_once("--true-cfg-scale has no effect without --negative-prompt, which may be empty.")
    return given
