"""One small case for each kernel that has never run on hardware, before it is trusted."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..reference.experts import ExpertsSpec
from ..reference.linear import LinearSpec
from ..reference.sample import SampleSpec
from ..reference.sample_row import SampleRow
from ..reference.sampling_params import SamplingParams
from ..registry import Kernel, Spec
from . import interfaces

# Two bf16 roundings of the largest output. This catches a broken kernel, not an imprecise one.
_TOLERANCE = 2**-6

Factory = Callable[[Any, torch.device], Any]
Trial = Callable[[Factory, torch.dtype, torch.device], Tensor]


def failure(kernel: Kernel, spec: Spec, device: torch.device) -> str | None:
    """How `kernel` differs from the reference in the spec's dtype, or None if it agrees."""
    return _failure(kernel, getattr(spec, "dtype", torch.float32), device)


@functools.cache
def _failure(kernel: Kernel, dtype: torch.dtype, device: torch.device) -> str | None:
    trial = TRIALS[kernel.op]
    reference = next(k for k in interfaces.KERNELS if k.op == kernel.op)
    expected = trial(reference.factory, dtype, device).double()
    try:
        actual = trial(kernel.factory, dtype, device).double()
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


TRIALS: dict[str, Trial] = {"linear": _linear, "experts": _experts, "sample": _sample}
