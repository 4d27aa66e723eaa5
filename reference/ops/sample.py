import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from ..sampling import noise
from ..sampling.processors import best_first, process, sanitize
from ..sampling.sample_row import SampleRow

NO_TOKEN = -1


@dataclass(frozen=True)
class SampleSpec:
    op: ClassVar[str] = "sample"
    vocab_size: int
    dtype: torch.dtype


@dataclass
class Logprob:
    logprob: float
    #: 1 for the most likely token; among equals, the lowest id ranks first.
    rank: int
    decoded_token: str | None = None


@dataclass
class SampleOutput:
    #: int64 [rows], on the logits' device; -1 for a row with no valid token.
    token_ids: Tensor
    #: None for a row that did not ask, or that has no valid token.
    logprobs: list[dict[int, Logprob] | None]


def sample(logits: Tensor, rows: Sequence[SampleRow], *, shortcut: bool = True) -> SampleOutput:
    """Each row's next token, and the logprobs that it asked for.

    logits: [rows, vocab], which may have no rows. Changes neither them nor `rows`. Biases and
    penalties round to fp32; probabilities and noise are in fp64.
    """
    tokens: list[int] = []
    reports: list[dict[int, Logprob] | None] = []
    for raw, row in zip(logits, rows, strict=True):
        processed = process(raw, row, shortcut=shortcut)
        tokens.append(token := draw(processed, row))
        if row.params.logprobs is None or token == NO_TOKEN:
            reports.append(None)
        else:
            source = raw if row.params.logprobs_mode == "raw_logprobs" else processed
            reports.append(logprobs(source, token, row.params.logprobs))
    return SampleOutput(torch.tensor(tokens, dtype=torch.int64, device=logits.device), reports)


def draw(processed: Tensor, row: SampleRow) -> int:
    """The Gumbel-max draw from softmax(processed), or for a greedy row the first maximum."""
    if processed.max() == -math.inf:
        return NO_TOKEN
    return int((processed if row.params.greedy else scores(processed, row)).argmax())


def scores(processed: Tensor, row: SampleRow) -> Tensor:
    """Logits plus noise, in fp64. Measured from the best logit, or a huge one would hide noise."""
    best = processed.max().double().view(1)
    return processed - best + noise.gumbel(row.key, len(processed), processed.device)


def logprobs(logits: Tensor, token: int, top: int) -> dict[int, Logprob]:
    """The logprob of `token`, then of the `top` best tokens (-1: all) that are not -inf or NaN."""
    x = sanitize(logits).double()
    order = best_first(x)
    possible = int((x > -math.inf).sum())
    ids = [token, *order[: possible if top == -1 else min(top, possible)].tolist()]
    values = x.log_softmax(0) if possible else x
    ranks = order.argsort() + 1
    return dict(zip(ids, map(Logprob, values[ids].tolist(), ranks[ids].tolist()), strict=True))
