"""One small case that each kernel must pass on this machine, before it is trusted."""

import functools
import math
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor

from ..reference.formats.weight_formats import QuantizedWeight, Weight
from ..reference.ops.attention import AttentionSpec, KvSpec
from ..reference.ops.experts import ExpertsSpec
from ..reference.ops.linear import LinearSpec
from ..reference.ops.quantize import CONVERSIONS, QuantizeSpec
from ..reference.ops.sample import SampleSpec
from ..reference.sampling.sample_row import SampleRow
from ..reference.sampling.sampling_params import SamplingParams
from ..registry import Kernel, Spec, accepts, nearest_allowed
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
_HEAD_DIMS = 64, 20  # one that fills whole words, and one that does not

Factory = Callable[[Any, torch.device], Any]
#: Runs a kernel on a spec. A result in integers must be exact.
Trial = Callable[[Factory, Any, torch.device], Tensor]


def failure(kernel: Kernel, spec: Spec, device: torch.device) -> str | None:
    """How `kernel` differs from the reference in the spec's dtype and format; None if it agrees."""
    # A kernel is never given a call that its limits refuse.
    stand_ins = [small for small in _stand_ins(kernel, spec) if accepts(kernel, small)] or [spec]
    failures = (_failure(kernel, cast(Hashable, small), device) for small in stand_ins)
    return next(filter(None, failures), None)


def _stand_ins(kernel: Kernel, spec: Spec) -> list[Spec]:
    """Small calls that take the same code. A model's layers share them, and so one check."""
    if isinstance(spec, KvSpec):
        # A layer's scales and heads make no difference.
        layout = replace(spec.layout, kv_heads=2, format=spec.layout.format.scaled(0.5, 1.5))
        if isinstance(spec, AttentionSpec):  # each size is code of its own
            return [replace(spec, layout=layout)]
        layouts = (replace(layout, block_size=16, head_dim=size) for size in _HEAD_DIMS)
        return [replace(spec, layout=each) for each in layouts]
    if isinstance(spec, LinearSpec):
        return [_resized(kernel, spec, in_features=_depth(spec), out_features=48)]
    if isinstance(spec, ExpertsSpec):
        return [_resized(kernel, spec, experts=3, hidden=_depth(spec), intermediate=35)]
    if isinstance(spec, SampleSpec):
        return [_resized(kernel, spec, vocab_size=4200)]
    return [spec]


def _resized(kernel: Kernel, spec: Any, **sizes: int) -> Any:
    """With these sizes, or the nearest that the kernel's limits allow."""
    return replace(spec, **{name: nearest_allowed(kernel, name, n) for name, n in sizes.items()})


@functools.cache
def _failure(kernel: Kernel, spec: Spec, device: torch.device) -> str | None:
    trial = TRIALS[kernel.op]
    reference = next(k for k in interfaces.KERNELS if k.op == kernel.op)
    expected = trial(reference.factory, spec, _CPU)  # where it is known to work
    try:
        with torch.random.fork_rng(devices=[]):  # a plug-in may draw from it, as nn.Linear does
            actual = trial(kernel.factory, spec, device).cpu().double()
    except Exception as error:  # whatever went wrong, the answer is to use another kernel
        return f"its self-check raised {error!r}"
    miss, largest = (actual - expected).abs().max(), expected.double().abs().max()
    if miss <= (_TOLERANCE * largest if expected.is_floating_point() else 0):  # NaN is not
        return None
    return f"it failed its self-check against the reference (relative error {miss / largest:.2g})"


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


def _quantize(factory: Factory, spec: QuantizeSpec, device: torch.device) -> Tensor:
    """The bytes of a whole group and a part of one, from each dtype that weights come in."""
    kernel, format = factory(spec, device), CONVERSIONS[spec.quantization]
    dtypes, rows, width = (torch.bfloat16, torch.float16, torch.float32), 3, format.group + 3
    out = QuantizedWeight.empty(format, (len(dtypes), rows, width), device)
    for dtype, codes, scales in zip(dtypes, out.codes.zero_(), out.scales.zero_(), strict=True):
        kernel.bind(_random(dtype, device, rows, width), codes, scales)()
    return torch.cat([out.codes, out.scales.view(torch.uint8)], dim=-1)


def _attention(factory: Factory, spec: AttentionSpec, device: torch.device) -> Tensor:
    """A prefill, and a decode that is long enough to be split, through a window and with sinks."""
    layout = spec.layout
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
    factory(spec, device).bind(query, pages, *batch, out, scale, 290, sinks)()
    return out


def _sample(factory: Factory, spec: SampleSpec, device: torch.device) -> Tensor:
    """For each row, 1 at its token, plus the probabilities that it reports."""
    vocab_size = spec.vocab_size
    requests = (
        SamplingParams(temperature=0, logit_bias={vocab_size - 1: 9.0}, logprobs=1),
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
    output = factory(spec, device).sample(_random(spec.dtype, device, len(rows), vocab_size), rows)
    result = torch.zeros(len(rows), vocab_size, dtype=torch.float32, device=_CPU)
    for row, token in enumerate(output.token_ids.tolist()):
        result[row, token] = 1
        for reported, entry in (output.logprobs[row] or {}).items():
            result[row, reported] += math.exp(entry.logprob)
    return result


TRIALS: dict[str, Trial] = {
    "linear": _linear,
    "experts": _experts,
    "quantize": _quantize,
    "attention": _attention,
    "sample": _sample,
    **ROWWISE_TRIALS,
    **KV_TRIALS,
}
