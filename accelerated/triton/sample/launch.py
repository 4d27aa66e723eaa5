"""Launches the Triton sampler."""

import torch
from torch import Tensor

from ....reference.ops.sample import SampleSpec
from ....reference.sampling.noise import BLOCK
from ...sampling import Buffers, FusedSampler, Plan
from ...tensors import has_dense_rows
from ..interpreter_safe import launching_on
from .kernels import draw, find_maxima, report
from .logits import TILE, Batch

# Fusing a penalty's multiply and subtract would round it differently from the other backends.
OPTIONS: dict[str, int] = {"num_warps": 8, "enable_fp_fusion": False}


def row_options(*, amd: bool) -> dict[str, int]:
    """For kernels with one program a row. Left alone, ptxas spills to fit two on a processor."""
    return OPTIONS if amd else OPTIONS | {"maxnreg": 255}


class Sample(FusedSampler):
    def __init__(self, spec: SampleSpec, device: torch.device) -> None:
        self.spec = spec
        self._row_options = row_options(amd=torch.version.hip is not None)
        # Stand-ins for empty arrays: a None would compile another variant of each kernel.
        self._no_ids = torch.empty(1, dtype=torch.int32, device=device)
        self._no_floats = torch.empty(1, dtype=torch.float32, device=device)

    def launch(self, logits: Tensor, plan: Plan, buffers: Buffers) -> None:
        rows, blocks = len(buffers.tokens), -(-self.spec.vocab_size // BLOCK)
        shape = rows, self.spec.vocab_size
        if logits.shape != shape or not has_dense_rows(logits):
            raise ValueError(f"logits must have shape {list(shape)} and contiguous rows")
        batch = Batch(
            logits,
            logits.stride(0),
            self.spec.vocab_size,
            buffers.plans,
            buffers.edit_ids if plan.edit_count else self._no_ids,
            buffers.edit_terms if plan.edit_count else self._no_floats,
            buffers.masks if plan.masks else self._no_ids,
            logits.new_empty(rows, 2, blocks, dtype=torch.float32),
            logits.new_empty(rows, blocks, dtype=torch.int32),
        )
        cuts = torch.empty_like(buffers.tokens)
        tiles = rows * -(-blocks // TILE.value)
        with launching_on(logits.device):
            find_maxima[(tiles,)](batch, False, **OPTIONS)
            if plan.edit_count or plan.masks:
                find_maxima[(tiles,)](batch, True, **OPTIONS)
            draw[(rows,)](batch, buffers.tokens, cuts, **self._row_options)
            if not plan.requests:
                return
            top_ids = buffers.top_ids if plan.top_count else self._no_ids
            top_logits = buffers.top_logits if plan.top_count else self._no_floats
            outputs = buffers.reports, top_ids, top_logits
            report[(rows,)](batch, buffers.tokens, cuts, *outputs, **self._row_options)
