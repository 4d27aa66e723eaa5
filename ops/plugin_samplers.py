"""Makes sure that a plug-in's sampler honours a row's mask, whether or not it knows of masks."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..reference.ops.sample import NO_TOKEN, SampleOutput, SampleSpec
from ..reference.sampling.processors import masked
from ..reference.sampling.sample_row import SampleRow
from ..registry import Kernel
from .definitions import SampleKernel


def with_masks(kernel: Kernel) -> Kernel:
    if kernel.op != "sample":
        return kernel
    return replace(kernel, factory=partial(_make, kernel.factory))


def _make(factory: Callable[[Any, Any], Any], spec: SampleSpec, device: torch.device) -> Any:
    sampler = factory(spec, device)
    return sampler if getattr(sampler, "reads_masks", False) else _MaskedFirst(sampler)


class _MaskedFirst:
    """Gives the sampler a copy of the logits, in which the masks have been applied."""

    def __init__(self, inner: SampleKernel) -> None:
        self._inner, self.spec, self.logprobs = inner, inner.spec, inner.logprobs

    def sample(self, logits: Tensor, rows: Sequence[SampleRow]) -> SampleOutput:
        if all(row.mask is None for row in rows):
            return self._inner.sample(logits, rows)
        output = self._inner.sample(torch.stack(list(map(masked, logits, rows))), rows)
        for i, (row, token) in enumerate(zip(rows, output.token_ids.tolist(), strict=True)):
            top, raw = row.params.logprobs, row.params.logprobs_mode == "raw_logprobs"
            if row.mask and raw and top is not None and token != NO_TOKEN:
                [output.logprobs[i]] = self.logprobs(logits[i : i + 1], [token], top)
        return output
