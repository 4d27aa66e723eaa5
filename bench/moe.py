"""One MoE layer with the shapes of a large model, on random weights in each format."""

import statistics
import time
from dataclasses import replace
from typing import Any

import torch
from tqdm import tqdm

from ..engine.planning.options import Options
from ..ops import checks
from ..ops.catalog import select
from ..ops.random_weights import random_weight
from ..reference.formats.weight_formats import QuantizedWeight, row_bytes
from ..reference.ops.activation import ClampedSwiGLU
from ..reference.ops.experts import ExpertsSpec
from ..reference.ops.quantize import CONVERSIONS
from ..registry.kernel import show
from .timing import TARGET_SHARE, Call, copy_bandwidth, seconds_each, verdict

#: Each model's layer, and how many experts a token takes.
LAYERS = {
    "Qwen3-30B-A3B": (ExpertsSpec(128, 2048, 768, torch.bfloat16), 8),
    "gpt-oss-20b": (ExpertsSpec(32, 2880, 2880, torch.bfloat16, activation=ClampedSwiGLU()), 4),
}
#: Tokens in a call, and the calls that are timed. Each has its own routing, so that it finds few of
#: its weights in the cache.
CALLS = {1: 32, 16: 5, 512: 2}

_MOST_DECODED = 16  # tokens; larger calls are not bound by memory, and have no target
_COPIED_BYTES, _COPIES, _GPU_TIMINGS = 1 << 30, 10, 9


def run(options: Options) -> list[dict[str, Any]]:
    """In the options' dtype, backend and format; with no format, in each. "auto" is the CPU."""
    device = checks.usable_device("cpu" if options.device == "auto" else options.device)
    name, dtype = checks.quantization(options.quantization), options.resolve_dtype(None)
    layers = [
        (model, replace(spec, dtype=dtype, weights=weights), top_k)
        for model, (spec, top_k) in LAYERS.items()
        for weights in ([CONVERSIONS[name]] if name else [None, *CONVERSIONS.values()])
    ]
    progress = tqdm(layers, leave=False, disable=None)
    rows = [row for layer in progress for row in _rows(*layer, options.backend, device)]
    return _beside_a_copy(rows, device) if _on_gpu(device) else rows


def format(rows: list[dict[str, Any]]) -> str:
    lines = [
        f"{'layer':<15}{'weights':<9}{'kernel':<13}{'tokens':>7}{'ms':>10}{'GB/s':>8}{'GOP/s':>8}"
    ]
    lines += [
        f"{r['model']:<15}{r['weights']:<9}{r['kernel']:<13}{r['tokens']:>7}"
        f"{r['seconds'] * 1e3:>10.3f}{r['bytes'] / r['seconds'] / 1e9:>8.1f}"
        f"{r['operations'] / r['seconds'] / 1e9:>8.0f}"
        for r in rows
    ]
    if "share" in rows[0]:
        ends = [f"{r['share']:>9.0%}{verdict(r['share'], r['target'])}" for r in rows]
        lines = [line + end for line, end in zip(lines, [f"{'of copy':>9}", *ends], strict=True)]
        lines.insert(0, f"Copy bandwidth: {rows[0]['copy_bytes_per_second'] / 1e9:,.1f} GB/s")
    return "\n".join(lines)


def _on_gpu(device: torch.device) -> bool:
    return device.type != "cpu"


def _beside_a_copy(rows: list[dict[str, Any]], device: torch.device) -> list[dict[str, Any]]:
    source = torch.ones(_COPIED_BYTES, dtype=torch.uint8, device=device)
    ceiling = copy_bandwidth(source, _COPIES, _GPU_TIMINGS)
    for row in rows:
        row["copy_bytes_per_second"] = ceiling
        row["share"] = row["bytes"] / row["seconds"] / ceiling
        row["target"] = TARGET_SHARE if row["tokens"] <= _MOST_DECODED else None
    return rows


def _rows(
    model: str, spec: ExpertsSpec, top_k: int, backend: str, device: torch.device
) -> list[dict[str, Any]]:
    rng, chosen = torch.Generator().manual_seed(0), select(spec, device, backend).require()
    kernel, wide = chosen.factory(spec, device), (spec.intermediate, spec.hidden)
    expert_bytes = 0
    for part, shape in (("gate", wide), ("up", wide), ("down", wide[::-1])):
        weight = random_weight(rng, spec.weights, spec.dtype, shape, std=shape[1] ** -0.5)
        if isinstance(weight, QuantizedWeight):
            weight = weight.map(lambda part: part.to(device))
        else:
            weight = weight.to(device)
        expert_bytes += shape[0] * row_bytes(spec.weights, spec.dtype, shape[1])
        for expert in range(spec.experts):
            kernel.load(expert, part, weight)
    rows = []
    for tokens, calls in CALLS.items():
        x = torch.randn(tokens, spec.hidden, generator=rng).to(device, spec.dtype)
        out, bound, touched = torch.empty_like(x), [], []
        for _ in range(1 + calls):
            shares, ids = torch.rand(tokens, spec.experts, generator=rng).topk(top_k)
            bound.append(kernel.bind(x, ids.to(device, torch.int32), shares.to(device), out))
            touched.append(len(ids.unique()))
        bound[0]()  # it touches new memory, or compiles
        if _on_gpu(device):
            seconds = seconds_each(bound[1:], device, _GPU_TIMINGS, chosen.backend)
            experts = statistics.mean(touched[1:])
        else:
            seconds = statistics.median(map(_seconds, bound[1:]))
            experts = statistics.median(touched[1:])
        rows.append(
            {
                "model": model,
                "weights": spec.quantization or show(spec.dtype),
                "kernel": chosen.name,
                "tokens": tokens,
                "seconds": seconds,
                "bytes": experts * expert_bytes,
                "operations": 6 * tokens * top_k * spec.hidden * spec.intermediate,
            }
        )
    return rows


def _seconds(call: Call) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start
