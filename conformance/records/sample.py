"""The sampler.

Tokens, reported ids and ranks must be exact. Every kernel orders the same fp32 logits, and no case
here is a near-tie (docs/sampling.md), as the seeds are fixed.

Budget: a logprob is (logit - peak) * scale - ln(mass) in fp64, so only the mass errs. The exponent
of each of its terms is rounded up to four times, and weighted by mass the exponents average at most
ln(vocab) in size. exp may lose 6 U32, and a block's fp32 sum, at most 32 additions deep, 32 U32.
The rest is fp64's rounding of the logprob itself.

Near-ties, for up to 2^20 tokens: the mass errs by under 94 U32 of itself, and any part of it by no
more, so a share of the mass errs by under 188 U32. Noise lies in (-3.2, 27.8), so a token that can
win has a scaled logit in (-31, 0], whose three roundings lose 93 U32. Its wait may lose 16 U32 of
itself, the logarithm 2 ulp (64 U32), and the sum 16 U32: 189 U32 for each of two scores.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from ...ops.interfaces import Bound, SampleKernel
from ...reference.noise import BLOCK
from ...reference.sample import SampleOutput, SampleSpec, sample
from ...reference.sample_row import SampleRow
from ...reference.sampling_params import SamplingParams
from ..budget import U32, Expected
from ..buffers import Buffers
from ..record import Case, Record, Tensors
from ..values import DTYPES, around

#: Two scores this far apart are ordered correctly.
SCORE_MARGIN = 512 * U32
#: A share of the mass this far from top_p is on the correct side of it.
SHARE_MARGIN = 256 * U32

_TOP = 3
_PROCESSED: dict[str, Any] = {"logprobs": _TOP, "logprobs_mode": "processed_logprobs"}
#: Rows take these in turn.
_REQUESTS = (
    SamplingParams(temperature=0, logprobs=_TOP, repetition_penalty=1.3),
    SamplingParams(temperature=0.5, top_p=0.6, **_PROCESSED),
    SamplingParams(top_k=9, top_p=0.9, min_p=0.05, frequency_penalty=0.4, **_PROCESSED),
    SamplingParams(),
)


@dataclass(frozen=True)
class SampleCase(Case):
    dtype: torch.dtype
    rows: int
    vocab_size: int
    logits: Literal["normal", "tied", "invalid"] = "normal"


class SampleRecord(Record[SampleCase]):
    op = "sample"
    per_token = ("logits", "numbers")

    def cases(self) -> Iterator[SampleCase]:
        yield SampleCase(torch.float32, 0, 5)
        for i, vocab_size in enumerate(around(BLOCK)):
            yield SampleCase(DTYPES[i % len(DTYPES)], 4, vocab_size, strided=True)
        yield SampleCase(torch.bfloat16, 4, 16500)  # enough to be shared between threads
        yield SampleCase(torch.float16, 4, 300, "tied")
        yield SampleCase(torch.float32, 5, 300, "invalid")

    def spec(self, case: SampleCase) -> SampleSpec:
        return SampleSpec(case.vocab_size, case.dtype)

    def inputs(self, case: SampleCase, rng: torch.Generator) -> Tensors:
        logits = 2 * torch.randn(case.rows, case.vocab_size, generator=rng)
        if case.logits == "tied":
            logits = (logits / 4).round()
        elif case.logits == "invalid":
            logits[logits < 0], logits[logits > 3] = -torch.inf, torch.nan
            logits[3, 7], logits[4] = torch.inf, torch.nan
        return {"logits": logits.to(case.dtype), "numbers": torch.arange(case.rows)}

    def bind(
        self, kernel: SampleKernel, case: SampleCase, inputs: Tensors, buffers: Buffers
    ) -> Bound:
        logits = buffers.input("logits", inputs["logits"], rows=True)
        rows = _rows(case, inputs)
        choices = buffers.output("choices", (len(rows), 1 + 2 * (1 + _TOP)), torch.int64)
        logprobs = buffers.output("logprobs", (len(rows), 1 + _TOP), torch.float64)

        def call() -> None:
            choices[:], logprobs[:] = _tabulate(kernel.sample(logits, rows))

        return call

    def expected(self, case: SampleCase, inputs: Tensors) -> dict[str, Expected]:
        choices, logprobs = _tabulate(sample(inputs["logits"], _rows(case, inputs), shortcut=False))
        of_mass = (4 * math.log(case.vocab_size) + 6 + 32) * U32
        budget = of_mass + 2**-50 * logprobs.abs().amax(1, keepdim=True)
        return {"choices": Expected(choices), "logprobs": Expected(logprobs, budget)}


def _rows(case: SampleCase, inputs: Tensors) -> list[SampleRow]:
    rows = []
    for number in inputs["numbers"].tolist():
        params = replace(_REQUESTS[number % len(_REQUESTS)], seed=number)
        rows.append(row := SampleRow(params, case.vocab_size, range(0, case.vocab_size, 3)))
        for token in (0, case.vocab_size - 1, 0):
            row.append(token)
    return rows


def _tabulate(output: SampleOutput) -> tuple[Tensor, Tensor]:
    """Each row's token followed by its reported ids and ranks, and its logprobs; padded with 0."""
    choices = torch.zeros(len(output.logprobs), 1 + 2 * (1 + _TOP), dtype=torch.int64)
    logprobs = torch.zeros(len(output.logprobs), 1 + _TOP, dtype=torch.float64)
    choices[:, 0] = output.token_ids
    for row, report in enumerate(output.logprobs):
        for i, (token, entry) in enumerate((report or {}).items()):
            choices[row, 1 + 2 * i], choices[row, 2 + 2 * i] = token, entry.rank
            logprobs[row, i] = entry.logprob
    return choices, logprobs


RECORD = SampleRecord()
