"""One small case for each kernel that has never run on hardware, before it is trusted."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..reference.attention import AttentionSpec
from ..reference.experts import ExpertsSpec
from ..reference.kv_layout import KvLayout
from ..reference.linear import LinearSpec
from ..reference.sample import SampleSpec
from ..reference.sample_row import SampleRow
from ..reference.sampling_params import SamplingParams
from ..registry import Kernel, Spec
from . import interfaces
from .kv_trials import KV_TRIALS

# Two bf16 roundings of the largest output. This catches a broken kernel, not an imprecise one.
_TOLERANCE = 2**-6

Factory = Callable[[Any, torch.device], Any]
#: Its second argument is a dtype or, for attention, a layout.
Trial = Callable[[Factory, Any, torch.device], Tensor]


def failure(kernel: Kernel, spec: Spec, device: torch.device) -> str | None:
    """How `kernel` differs from the reference in the spec's dtype, or None if it agrees."""
    if isinstance(spec, AttentionSpec):
        # Each format and size is code of its own. A layer's scales and heads make no difference.
        layout = replace(spec.layout, kv_heads=2, format=spec.layout.format.scaled(0.5, 1.5))
        return _failure(kernel, layout, device)
    return _failure(kernel, getattr(spec, "dtype", torch.float32), device)


@functools.cache
def _failure(kernel: Kernel, variant: torch.dtype | KvLayout, device: torch.device) -> str | None:
    trial = TRIALS[kernel.op]
    reference = next(k for k in interfaces.KERNELS if k.op == kernel.op)
    expected = trial(reference.factory, variant, device).double()
    try:
        actual = trial(kernel.factory, variant, device).double()
    except Exception as error:  # whatever went wrong, the answer is to use another kernel
        return f"its self-check raised {error!r}"
    error_size = float((actual - expected).abs().max() / expected.abs().max())
    if error_size <= _TOLERANCE:
        return None
    return f"it failed its self-check against the reference (relative error {error_size:.2g})"


def _random(dtype: torch.dtype, device: torch.device, *shape: int) -> Tensor:
    generator = torch.Generator().manual_seed(sum(shape))
    return (torch.randn(shape, generator=generator, device="cpu") / 4).to(device, dtype)


def _linear(factory: Factory, dtype: torch.dtype, device: torch.device) -> Tensor:
    kernel = factory(LinearSpec(67, 35, dtype), device)
    kernel.load(_random(dtype, device, 35, 67))
    out = torch.zeros(27, 35, dtype=dtype, device=device)
    kernel.bind(_random(dtype, device, 27, 67), out)()
    return out


def _experts(factory: Factory, dtype: torch.dtype, device: torch.device) -> Tensor:
    kernel = factory(ExpertsSpec(3, 67, 35, dtype), device)
    for expert, (gate, up, down) in enumerate(_random(dtype, device, 3, 3, 35, 67)):
        for part, weight in (("gate", gate), ("up", up), ("down", down.T)):
            kernel.load(expert, part, weight)
    ids = torch.arange(54, dtype=torch.int32, device=device).view(27, 2) % 4 - 1
    out = torch.zeros(27, 67, dtype=dtype, device=device)
    weights = _random(torch.float32, device, 27, 2)
    kernel.bind(_random(dtype, device, 27, 67), ids, weights, out)()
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
    **KV_TRIALS,
}
