"""One MoE layer with the shapes of a large model, on random weights in each format."""

import statistics
import time
from dataclasses import replace
from typing import Any

import torch
from tqdm import tqdm

from ..engine.options import Options
from ..ops import checks
from ..ops.catalog import CPU, select
from ..ops.random_weights import random_weight
from ..reference.activation import ClampedSwiGLU
from ..reference.experts import ExpertsSpec
from ..reference.quantize import CONVERSIONS
from ..reference.weight_formats import row_bytes
from ..registry.kernel import show

#: Each model's layer, and how many experts a token takes.
LAYERS = {
    "Qwen3-30B-A3B": (ExpertsSpec(128, 2048, 768, torch.bfloat16), 8),
    "gpt-oss-20b": (ExpertsSpec(32, 2880, 2880, torch.bfloat16, activation=ClampedSwiGLU()), 4),
}
#: Tokens in a call, and the calls that are timed. Each has its own routing, so that it finds few of
#: its weights in the cache.
CALLS = {1: 32, 16: 5, 512: 2}


def run(options: Options) -> list[dict[str, Any]]:
    """In the options' dtype, backend and format; with no format, in each."""
    name, dtype = checks.quantization(options.quantization), options.resolve_dtype(None)
    layers = [
        (model, replace(spec, dtype=dtype, weights=weights), top_k)
        for model, (spec, top_k) in LAYERS.items()
        for weights in ([CONVERSIONS[name]] if name else [None, *CONVERSIONS.values()])
    ]
    return [row for layer in tqdm(layers, leave=False) for row in _rows(*layer, options.backend)]


def format(rows: list[dict[str, Any]]) -> str:
    lines = [
        f"{'layer':<15}{'weights':<9}{'kernel':<13}{'tokens':>7}{'ms':>10}{'GB/s':>8}{'GOP/s':>8}"
    ]
    lines += [
        f"{r['model']:<15}{r['weights']:<9}{r['kernel']:<13}{r['tokens']:>7}"
        f"{r['seconds'] * 1e3:>10.2f}{r['bytes'] / r['seconds'] / 1e9:>8.1f}"
        f"{r['operations'] / r['seconds'] / 1e9:>8.0f}"
        for r in rows
    ]
    return "\n".join(lines)


def _rows(model: str, spec: ExpertsSpec, top_k: int, backend: str) -> list[dict[str, Any]]:
    rng, chosen = torch.Generator().manual_seed(0), select(spec, CPU, backend).require()
    kernel, wide = chosen.factory(spec, CPU), (spec.intermediate, spec.hidden)
    expert_bytes = 0
    for part, shape in (("gate", wide), ("up", wide), ("down", wide[::-1])):
        weight = random_weight(rng, spec.weights, spec.dtype, shape, std=shape[1] ** -0.5)
        expert_bytes += shape[0] * row_bytes(spec.weights, spec.dtype, shape[1])
        for expert in range(spec.experts):
            kernel.load(expert, part, weight)
    rows = []
    for tokens, calls in CALLS.items():
        x = torch.randn(tokens, spec.hidden, generator=rng).to(spec.dtype)
        timings, touched = [], []
        for _ in range(1 + calls):  # the first touches new memory
            shares, ids = torch.rand(tokens, spec.experts, generator=rng).topk(top_k)
            call = kernel.bind(x, ids.int(), shares, torch.empty_like(x))
            start = time.perf_counter()
            call()
            timings.append(time.perf_counter() - start)
            touched.append(len(ids.unique()))
        rows.append(
            {
                "model": model,
                "weights": spec.quantization or show(spec.dtype),
                "kernel": chosen.name,
                "tokens": tokens,
                "seconds": statistics.median(timings[1:]),
                "bytes": statistics.median(touched[1:]) * expert_bytes,
                "operations": 6 * tokens * top_k * spec.hidden * spec.intermediate,
            }
        )
    return rows
