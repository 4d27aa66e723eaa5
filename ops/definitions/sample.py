import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated

import torch
from torch import Tensor

from ...reference.ops.sample import Logprob, SampleOutput, SampleSpec, logprobs, sample
from ...reference.sampling.sample_row import SampleRow
from ...reference.sampling.sampling_params import SamplingParams
from ..op import Arguments, Implementation, Op, Reads
from ..small_cases import random

__all__ = ["SampleKernel", "SampleSpec"]


class SampleKernel(Implementation):
    spec: SampleSpec

    def sample(
        self,
        logits: Annotated[Tensor, Reads("rows vocab_size", strided=True)],
        rows: Sequence[SampleRow],
    ) -> SampleOutput:
        """Its work differs from step to step, so it is called and not bound."""
        return sample(logits, rows)

    def logprobs(self, logits: Tensor, tokens: Sequence[int], top: int) -> list[dict[int, Logprob]]:
        """For each row, the raw logprob of its token, and then of the `top` best (-1: all)."""
        return [logprobs(row, token, top) for row, token in zip(logits, tokens, strict=True)]


class SampleOp(Op):
    reference = SampleKernel
    method = "sample"

    def stand_ins(self, spec: SampleSpec) -> list[SampleSpec]:
        return [replace(spec, vocab_size=4200)]

    def small_case(
        self, kernel: SampleKernel, spec: SampleSpec, device: torch.device
    ) -> Iterator[Arguments]:
        size = spec.vocab_size
        cuts = SamplingParams(top_k=9, top_p=0.7, repetition_penalty=2.0)
        requests = (
            SamplingParams(temperature=0, logit_bias={size - 1: 9.0}, logprobs=1),
            SamplingParams(),
            replace(cuts, logprobs=3, logprobs_mode="processed_logprobs"),
            SamplingParams(logprobs=1, logprobs_mode="processed_logprobs"),
        )
        rows = [SampleRow(params, size, range(0, size, 2), seed=1) for params in requests]
        rows[-1].mask = sum(1 << t for t in range(0, size, 331)).to_bytes(-(-size // 8), "little")
        yield {"logits": random(spec.dtype, device, len(rows), size), "rows": rows}

    def run(
        self, kernel: SampleKernel, spec: SampleSpec, arguments: Arguments
    ) -> dict[str, Tensor]:
        """Each row's token, and the probabilities that it reports."""
        output = kernel.sample(*self.in_order(arguments))
        reported = torch.zeros_like(arguments["logits"], dtype=torch.float32, device="cpu")
        for row, report in zip(reported, output.logprobs, strict=True):
            for token, entry in (report or {}).items():
                row[token] = math.exp(entry.logprob)
        return {"tokens": output.token_ids, "probabilities": reported}
