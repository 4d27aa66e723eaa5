"""One small case for each kernel that has never run on hardware, before it is trusted."""

import functools
import math
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor

from ..reference.attention import AttentionSpec, KvSpec
from ..reference.experts import ExpertsSpec
from ..reference.kv_layout import KvLayout
from ..reference.linear import LinearSpec
from ..reference.sample import SampleSpec
from ..reference.sample_row import SampleRow
from ..reference.sampling_params import SamplingParams
from ..reference.weight_formats import Weight
from ..registry import Kernel, Spec
from . import interfaces
from .kv_trials import KV_TRIALS
from .random_weights import random_weight
from .rowwise_trials import ROWWISE_TRIALS
from .rowwise_trials import random as _random

# Two bf16 roundings of the largest output. This catches a broken kernel, not an imprecise one.
_TOLERANCE = 2**-6
_CPU = torch.device("cpu")
#: A matrix kernel may have different code for each of these.
_BATCHES = slice(0, 1), slice(1, 40), slice(40, 140)

Factory = Callable[[Any, torch.device], Any]
#: Its second argument is a dtype, that and a KV format, a KV layout or a small spec.
Trial = Callable[[Factory, Any, torch.device], Tensor]


def failure(kernel: Kernel, spec: Spec, device: torch.device) -> str | None:
    """How `kernel` differs from the reference in the spec's dtype and format; None if it agrees."""
    if isinstance(spec, AttentionSpec):
        # Each format and size is code of its own. A layer's scales and heads make no difference.
        layout = replace(spec.layout, kv_heads=2, format=spec.layout.format.scaled(0.5, 1.5))
        return _failure(kernel, layout, device)
    if isinstance(spec, KvSpec):
        return _failure(kernel, (spec.dtype, spec.format), device)
    if spec.op in ROWWISE_TRIALS:
        return _failure(kernel, cast(Hashable, spec), device)
    if isinstance(spec, LinearSpec):
        return _failure(kernel, replace(spec, in_features=_depth(spec), out_features=48), device)
    if isinstance(spec, ExpertsSpec):
        small = replace(spec, experts=3, hidden=_depth(spec), intermediate=35)
        return _failure(kernel, small, device)
    return _failure(kernel, getattr(spec, "dtype", torch.float32), device)


@functools.cache
def _failure(kernel: Kernel, variant: Hashable, device: torch.device) -> str | None:
    trial = TRIALS[kernel.op]
    reference = next(k for k in interfaces.KERNELS if k.op == kernel.op)
    expected = trial(reference.factory, variant, _CPU).cpu().double()  # where it is known to work
    try:
        actual = trial(kernel.factory, variant, device).cpu().double()
    except Exception as error:  # whatever went wrong, the answer is to use another kernel
        return f"its self-check raised {error!r}"
    error_size = float((actual - expected).abs().max() / expected.abs().max())
    if error_size <= _TOLERANCE:
        return None
    return f"it failed its self-check against the reference (relative error {error_size:.2g})"


def _weight(spec: Any, device: torch.device, seed: int, *shape: int) -> Weight:
    rng = torch.Generator().manual_seed(seed)
    weight = random_weight(rng, spec.weights, spec.dtype, shape, std=0.25)
    return weight.to(device) if isinstance(weight, Tensor) else weight.map(lambda t: t.to(device))


def _depth(spec: Any) -> int:
    """Has whole groups of scales and a part of one."""
    return 2 * min(max(spec.weights.group, spec.weights.block), 512) + 3 if spec.weights else 67


def _linear(factory: Factory, spec: LinearSpec, device: torch.device) -> Tensor:
    kernel = factory(spec, device)
    kernel.load(_weight(spec, device, 0, spec.out_features, spec.in_features))
    x = _random(spec.dtype, device, _BATCHES[-1].stop, spec.in_features)
    out = x.new_zeros(len(x), spec.out_features)
    for rows in _BATCHES:
        kernel.bind(x[rows], out[rows])()
    kernel.load_bias(4 * _random(torch.float32, device, spec.out_features))
    kernel.bind(x[:1], logits := torch.zeros_like(out[:1], dtype=torch.float32), 0.5)()
    return torch.cat([out.float(), logits])


def _experts(factory: Factory, spec: ExpertsSpec, device: torch.device) -> Tensor:
    kernel, shape = factory(spec, device), (spec.intermediate, spec.hidden)
    for expert in range(spec.experts):
        for seed, part in enumerate(("gate", "up", "down"), 3 * expert):
            size = shape[::-1] if part == "down" else shape
            kernel.load(expert, part, _weight(spec, device, seed, *size))
    widths = 2 * spec.intermediate, spec.hidden
    kernel.load_bias(*(4 * _random(torch.float32, device, spec.experts, n) for n in widths))
    x = _random(spec.dtype, device, _BATCHES[-1].stop, spec.hidden)
    ids = torch.arange(2 * len(x), dtype=torch.int32, device=device).view(-1, 2) % 4 - 1
    out, weights = torch.zeros_like(x), _random(torch.float32, device, *ids.shape)
    for rows in _BATCHES:
        kernel.bind(x[rows], ids[rows], weights[rows], out[rows])()
    return out


def _attention(factory: Factory, layout: KvLayout, device: torch.device) -> Tensor:
    """A prefill, and a decode that is long enough to be split, through a window and with sinks."""
    lengths, queries, heads = (21, 300), (5, 1), 2 * layout.kv_heads
    width = -(-max(lengths) // layout.block_size)
    slots = torch.arange(width * layout.block_size, device=device)
    key, value = _random(layout.dtype, device, 2, len(slots), layout.kv_heads, layout.head_dim)
    pages = torch.zeros(width, layout.page_bytes, dtype=torch.uint8, device=device)
    layout.write(pages, key, value, slots)
    tables = [list(range(width)), list(reversed(range(width)))]
    batch = (torch.tensor(x, dtype=torch.int32, device=device) for x in (tables, lengths, queries))
    query = _random(layout.dtype, device, sum(queries), heads, layout.head_dim)
    out, sinks = torch.zeros_like(query), _random(torch.float32, device, heads)
    scale = 32 / math.sqrt(layout.head_dim)  # a few keys get most of the weight
    factory(AttentionSpec(layout), device).bind(query, pages, *batch, out, scale, 290, sinks)()
    return out


def _sample(factory: Factory, dtype: torch.dtype, device: torch.device) -> Tensor:
    """For each row, 1 at its token, plus the probabilities that it reports."""
    vocab_size = 4200
    requests = (
        SamplingParams(temperature=0, logit_bias={4150: 9.0}, logprobs=1),
        SamplingParams(),
        SamplingParams(
            top_k=9,
            top_p=0.7,
            repetition_penalty=2.0,
            logprobs=3,
            logprobs_mode="processed_logprobs",
        ),
    )
    rows = [SampleRow(params, vocab_size, range(0, vocab_size, 2), seed=1) for params in requests]
    kernel = factory(SampleSpec(vocab_size, dtype), device)
    output = kernel.sample(_random(dtype, device, len(rows), vocab_size), rows)
    result = torch.zeros(len(rows), vocab_size)
    for row, token in enumerate(output.token_ids.tolist()):
        result[row, token] = 1
        for reported, entry in (output.logprobs[row] or {}).items():
            result[row, reported] += math.exp(entry.logprob)
    return result


TRIALS: dict[str, Trial] = {
    "linear": _linear,
    "experts": _experts,
    "attention": _attention,
    "sample": _sample,
    **ROWWISE_TRIALS,
    **KV_TRIALS,
}
