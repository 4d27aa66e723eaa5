"""The sampler.

Tokens, reported ids and ranks must be exact, as every kernel orders the same fp32 logits. At a
near-tie the oracle takes the kernel's side, and judges the rest of the row from there.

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
from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from ...ops.definitions import SampleKernel
from ...ops.op import Arguments, Bound
from ...reference.ops.sample import Logprob, SampleOutput, SampleSpec, sample, scores
from ...reference.ops.sample import logprobs as reference_logprobs
from ...reference.sampling.noise import BLOCK
from ...reference.sampling.processors import best_first, process
from ...reference.sampling.sample_row import SampleRow
from ...reference.sampling.sampling_params import FP32_TINY, SamplingParams
from ..harness import real_sizes as real
from ..harness.budget import U32, Expected
from ..harness.buffers import Buffers
from ..harness.record import Case, Record, Tensors
from .shared.saved_rows import rows_from_bytes
from .shared.values import DTYPES, EACH_DTYPE, around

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
_RARER_REQUESTS = (
    SamplingParams(logprobs=_TOP),
    SamplingParams(allowed_token_ids=(1, 5, BLOCK, 3 * BLOCK - 1), **_PROCESSED),
    SamplingParams(logit_bias={2: 9.0, BLOCK - 1: -9.0}, presence_penalty=-1.5, **_PROCESSED),
    SamplingParams(temperature=0, allowed_token_ids=(0, 2 * BLOCK + 1), logprobs=_TOP),
    SamplingParams(temperature=2, min_p=0.3, **_PROCESSED),
    SamplingParams(top_k=1, repetition_penalty=0.5, **_PROCESSED),
)


@dataclass(frozen=True)
class SampleCase(Case):
    dtype: torch.dtype
    rows: int
    vocab_size: int
    #: With "last", the last token is the best in every other row.
    logits: Literal["normal", "tied", "invalid", "last"] = "normal"
    #: The most top logprobs that any row reports.
    top: int = _TOP
    #: Scores the tokens in `numbers`, as for a prompt, and draws none.
    given: bool = False
    #: For the rows that have one, and then their only cut.
    top_k: int | None = None
    #: Draws that each row has made before the three in its history.
    generated: int | None = None
    #: Gives most rows a mask, as `_mask` describes.
    masked: bool = False
    #: Rows take the rarer requests. Those name tokens of three blocks.
    rarer: bool = False


class SampleRecord(Record[SampleCase]):
    op = "sample"
    formats = EACH_DTYPE[::-1]  # fp32 first, as the engine's logits are
    per_token = ("logits", "numbers")

    def cases(self) -> Iterator[SampleCase]:
        yield SampleCase(torch.float32, 0, 5)
        for i, vocab_size in enumerate(around(BLOCK)):
            yield SampleCase(DTYPES[i % len(DTYPES)], 4, vocab_size, strided=True)
        yield SampleCase(torch.bfloat16, 4, 16500)  # enough to be shared between threads
        yield SampleCase(torch.float16, 4, 300, "tied")
        yield SampleCase(torch.float32, 5, 300, "invalid")
        yield SampleCase(torch.float32, 5, 300, "invalid", given=True)
        yield SampleCase(torch.float32, 10, 5 * BLOCK + 3, strided=True, masked=True)
        yield SampleCase(torch.bfloat16, 10, 4 * BLOCK, "invalid", masked=True)
        yield SampleCase(torch.float16, 4, BLOCK - 1, "tied", masked=True)
        yield SampleCase(torch.float32, len(_RARER_REQUESTS), 4 * BLOCK + 9, rarer=True)

    def large_cases(self) -> dict[str, SampleCase]:
        case = partial(SampleCase, torch.bfloat16)
        return {
            "vocabulary": case(4, real.VOCABULARY, "last"),
            "mask": case(2, real.VOCABULARY, "last", masked=True),
            "token id": case(2, real.VOCABULARY, given=True),
            "sequences": case(real.SEQUENCES, 64),
            "top-k": case(4, 20000, top_k=real.SAMPLED_TOP_K),
            "logprobs": case(4, 2000, top=real.LOGPROBS),
            "generated": case(8, 300, generated=real.GENERATED),
        }

    def far_cases(self) -> dict[str, SampleCase]:
        return {"row offset": SampleCase(torch.bfloat16, 4, 300, spread=True)}

    def spec(self, case: SampleCase) -> SampleSpec:
        return SampleSpec(case.vocab_size, case.dtype)

    def inputs(self, case: SampleCase, rng: torch.Generator) -> Tensors:
        logits = 2 * torch.randn(case.rows, case.vocab_size, generator=rng)
        if case.logits == "tied":
            logits = (logits / 4).round()
        elif case.logits == "invalid":
            logits[logits < 0], logits[logits > 3] = -torch.inf, torch.nan
            logits[3, 7], logits[4] = torch.inf, torch.nan
        elif case.logits == "last":
            logits[::2, -1] = logits[::2].amax(1) * 2
        numbers = torch.arange(case.rows)
        if case.given:
            numbers = (case.vocab_size - 1 - numbers) % case.vocab_size
        return {"logits": logits.to(case.dtype), "numbers": numbers}

    def bind(
        self, kernel: SampleKernel, case: SampleCase, inputs: Tensors, buffers: Buffers
    ) -> Bound:
        logits = buffers.input("logits", inputs["logits"], rows=True)
        choices = buffers.output("choices", (len(logits), 1 + 2 * (1 + case.top)), torch.int64)
        logprobs = buffers.output("logprobs", (len(logits), 1 + case.top), torch.float64)

        def call() -> None:
            choices[:], logprobs[:] = _run(kernel, case, logits, inputs)

        return call

    def case_of(self, spec: SampleSpec, call: Arguments) -> SampleCase:
        """The call is of `sample` or, if it has `top`, of `logprobs`."""
        given, size = "top" in call, spec.vocab_size
        tops = [call["top"]] if given else [row.params.logprobs or 0 for row in call["rows"]]
        top = size if -1 in tops else min(max(tops), size)
        return SampleCase(spec.dtype, len(call["logits"]), size, top=top, given=given)

    def expected(self, case: SampleCase, inputs: Tensors) -> dict[str, Expected]:
        oracle = _Oracle(self.spec(case), inputs["logits"].device)
        return _expected(case, *_run(oracle, case, inputs["logits"], inputs))

    def at_near_ties(
        self, case: SampleCase, inputs: Tensors, outputs: Tensors, expected: Mapping[str, Expected]
    ) -> Mapping[str, Expected]:
        choices, logprobs = (expected[name].value.clone() for name in ("choices", "logprobs"))
        right = torch.stack([expected[name].used(outputs[name]) <= 1 for name in outputs]).all(0)
        if case.given or right.all():
            return expected
        for i, row in enumerate(_rows(case, inputs)):
            token, logprob = int(outputs["choices"][i, 0]), float(outputs["logprobs"][i, 0])
            raw, top = inputs["logits"][i], row.params.logprobs
            if right[i] or (processed := _if_drawn(raw, row, token, logprob)) is None:
                continue
            source = raw if row.params.logprobs_mode == "raw_logprobs" else processed
            report = None if top is None else reference_logprobs(source, token, top)
            choices[i : i + 1], logprobs[i : i + 1] = tabulate([token], [report], case.top)
        return _expected(case, choices, logprobs)


class _Oracle(SampleKernel):
    def sample(self, logits: Tensor, rows: Sequence[SampleRow]) -> SampleOutput:
        return sample(logits, rows, shortcut=False)


def _run(
    kernel: SampleKernel, case: SampleCase, logits: Tensor, inputs: Tensors
) -> tuple[Tensor, Tensor]:
    if case.given:
        tokens = inputs["numbers"].tolist()
        return tabulate(tokens, kernel.logprobs(logits, tokens, case.top), case.top)
    output = kernel.sample(logits, _rows(case, inputs))
    return tabulate(output.token_ids.tolist(), output.logprobs, case.top)


def _expected(case: SampleCase, choices: Tensor, logprobs: Tensor) -> dict[str, Expected]:
    of_mass = (4 * math.log(case.vocab_size) + 6 + 32) * U32
    budget = of_mass + 2**-50 * logprobs.nan_to_num(neginf=0).abs().amax(1, keepdim=True)
    return {"choices": Expected(choices), "logprobs": Expected(logprobs, budget)}


def _if_drawn(raw: Tensor, row: SampleRow, token: int, logprob: float) -> Tensor | None:
    """The processed logits from which `token` may be drawn within the margins; None if none."""
    params = row.params
    if params.greedy or not 0 <= token < len(raw):
        return None

    def with_top_p(margin: float) -> Tensor:
        moved, share = copy(row), min(1, max(FP32_TINY, params.top_p + margin))
        moved.params = replace(params, top_p=share) if params.top_p < 1 else params
        return process(raw, moved, shortcut=False)

    narrow, wide = with_top_p(-SHARE_MARGIN), with_top_p(SHARE_MARGIN)
    if wide[token] == -math.inf:
        return None
    order = best_first(wide)
    kept = max(int((narrow > -math.inf).sum()), int((order == token).nonzero()) + 1)
    if params.logprobs is not None and params.logprobs_mode == "processed_logprobs":
        masses = wide[order].logcumsumexp(0)[kept - 1 :]  # the logprob tells where the cut fell
        kept += int((wide[token] - masses - logprob).abs().argmin())
    processed = wide.index_fill(0, order[kept:], -math.inf)
    noisy = scores(processed, row)
    return processed if noisy[token] >= noisy.max() - SCORE_MARGIN else None


def _rows(case: SampleCase, inputs: Tensors) -> list[SampleRow]:
    numbers, rows = inputs["numbers"].tolist(), []
    if "requests" in inputs:
        requests = rows_from_bytes(inputs["requests"], case.vocab_size)
        return [requests[number] for number in numbers]
    for number in numbers:
        turns = _RARER_REQUESTS if case.rarer else _REQUESTS
        params = turns[number % len(turns)]
        params = replace(params, seed=number, logprobs=params.logprobs and case.top)
        if case.top_k and params.top_k:
            params = replace(params, top_k=case.top_k, top_p=1.0, min_p=0.0)
        penalizes = params.repetition_penalty != 1 or params.frequency_penalty
        prompt = range(0, case.vocab_size if penalizes else 0, 3)
        rows.append(row := SampleRow(params, case.vocab_size, prompt))
        for token in (0, case.vocab_size - 1, 0):
            row.append(token)
        row.position += case.generated or 0
        row.mask = _mask(case.vocab_size, number) if case.masked else None
    return rows


def _mask(vocab_size: int, number: int) -> bytes | None:
    """Blocks that are random, full, full but for one token, and empty take turns.

    The last token is banned, and the spare bits after it are set. Of ten rows, one has no mask,
    one allows two tokens, and one none.
    """
    if number % 10 == 5:
        return None
    rng = np.random.default_rng(number)
    bits = rng.random((-(-vocab_size // BLOCK), BLOCK)) < 0.5
    kinds = (np.arange(len(bits)) + number % 2) % 4
    bits[kinds > 0] = (kinds[kinds > 0] < 3)[:, None]
    bits[kinds == 2, rng.integers(BLOCK)] = False
    bits = bits.ravel()
    if number % 10 > 7:
        bits[:] = False
        bits[rng.integers(vocab_size, size=2)] = number % 10 == 8
    bits[vocab_size - 1], bits[vocab_size:] = False, True
    return np.packbits(bits, bitorder="little")[: -(-vocab_size // 8)].tobytes()


def tabulate(
    tokens: Sequence[int], reports: Sequence[Mapping[int, Logprob] | None], top: int
) -> tuple[Tensor, Tensor]:
    """Each row's token followed by its reported ids and ranks, and its logprobs; padded with 0."""
    choices = torch.zeros(len(tokens), 1 + 2 * (1 + top), dtype=torch.int64)
    logprobs = torch.zeros(len(tokens), 1 + top, dtype=torch.float64)
    for row, (token, report) in enumerate(zip(tokens, reports, strict=True)):
        entries = (report or {}).items()
        listed = [token, *(n for reported, entry in entries for n in (reported, entry.rank))]
        choices[row, : len(listed)] = choices.new_tensor(listed)
        logprobs[row, : len(entries)] = logprobs.new_tensor([e.logprob for _, e in entries])
    return choices, logprobs


RECORD = SampleRecord()
