"""The steps between a row of logits and the distribution that is drawn from, in their order."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..precision import widen
from .sample_row import SampleRow
from .sampling_params import normal_fp32


@dataclass(frozen=True)
class Processor:
    #: The fields of `SamplingParams` that can make it active.
    fields: tuple[str, ...]
    #: Where this is false, `apply` would leave the distribution as it is.
    active: Callable[[SampleRow], object]
    apply: Callable[[Tensor, SampleRow], Tensor]


def process(logits: Tensor, row: SampleRow, *, shortcut: bool = True) -> Tensor:
    """One row's logits after every processor, with -inf for the tokens that cannot be drawn.

    The shortcut skips the inactive processors. If all are inactive and no logit is NaN or +inf,
    it returns `logits` itself, neither copied nor widened.
    """
    processors = [p for p in PROCESSORS if p.active(row) or not shortcut]
    if not processors and logits.max() < math.inf:
        return logits
    x = sanitize(logits)
    for processor in processors:
        x = sanitize(processor.apply(x, row))
    return x


def sanitize(logits: Tensor) -> Tensor:
    """A widened copy in which NaN is -inf, and +inf the largest finite value."""
    return widen(logits).nan_to_num(nan=-math.inf, neginf=-math.inf)


def best_first(x: Tensor) -> Tensor:
    """Token ids from the highest logit down; among equals, the lowest id first."""
    return x.argsort(descending=True, stable=True)


def _index(x: Tensor, tokens: Collection[int]) -> Tensor:
    return torch.tensor(list(tokens), dtype=torch.int64, device=x.device)


def _marked(x: Tensor, tokens: Collection[int]) -> Tensor:
    return torch.zeros_like(x, dtype=torch.bool).index_fill(0, _index(x, tokens), True)


def _ban(x: Tensor, tokens: Collection[int]) -> Tensor:
    return x.masked_fill(_marked(x, tokens), -math.inf)


def masked(x: Tensor, row: SampleRow) -> Tensor:
    """A copy, with -inf for the tokens that the row's mask rules out."""
    if row.mask is None:
        return x
    bits = np.unpackbits(np.frombuffer(row.mask, np.uint8), count=len(x), bitorder="little")
    return x.where(torch.from_numpy(bits).to(x.device, torch.bool), -math.inf)


def _allowed(x: Tensor, row: SampleRow) -> Tensor:
    return x.where(_marked(x, row.allowed or range(len(x))), -math.inf)


def _bad_words(x: Tensor, row: SampleRow) -> Tensor:
    def next_would_finish(word: tuple[int, ...]) -> bool:
        return len(word) == 1 or tuple(row.output[1 - len(word) :]) == word[:-1]

    return _ban(x, [word[-1] for word in row.bad_words if next_would_finish(word)])


def _too_short(row: SampleRow) -> bool:
    return len(row.output) < row.params.min_tokens


def _min_tokens(x: Tensor, row: SampleRow) -> Tensor:
    return _ban(x, row.stop_ids if _too_short(row) else ())


def _logit_bias(x: Tensor, row: SampleRow) -> Tensor:
    bias = row.params.logit_bias or {}
    return x.index_add(0, _index(x, bias), x.new_tensor(list(bias.values())))


def _repetition(x: Tensor, row: SampleRow) -> Tensor:
    penalty = x.new_tensor([normal_fp32(row.params.repetition_penalty)])
    penalized = torch.where(x > 0, x / penalty, x * penalty)
    return penalized.where(_marked(x, [*row.prompt, *row.output]), x)


def _frequency_and_presence(x: Tensor, row: SampleRow) -> Tensor:
    counts = _index(x, row.output).bincount(minlength=len(x)).double()
    penalty = row.params.frequency_penalty * counts + row.params.presence_penalty * counts.sign()
    return x - penalty.to(x.dtype)


def _min_p(x: Tensor, row: SampleRow) -> Tensor:
    return x.masked_fill(x < x.max() + row.params.min_p_offset, -math.inf)


def _top_k(x: Tensor, row: SampleRow) -> Tensor:
    k = row.params.top_k if row.params.top_k > 0 else len(x)
    return x.index_fill(0, best_first(x)[k:], -math.inf)


def _top_p(x: Tensor, row: SampleRow) -> Tensor:
    """Keeps a token while the mass of those ranked ahead of it is below top_p."""
    order = best_first(x)
    scaled = _temperature(x, row)[order]
    mass = (scaled - scaled[0]).exp().cumsum(0)
    reached = (mass[:-1] >= row.params.top_p * mass[-1]) & (row.params.top_p < 1)
    return x.index_fill(0, order[1:][reached], -math.inf)


def _temperature(x: Tensor, row: SampleRow) -> Tensor:
    """In fp64, where a tiny temperature overflows nothing and no two logits round together."""
    return x.double() * row.params.inverse_temperature


#: Temperature scales last, but min-p and top-p allow for it, so it is as if it came before them.
#: The three filters cannot change a greedy row's token.
PROCESSORS = (
    Processor(("structured_outputs",), lambda row: row.mask, masked),
    Processor(("allowed_token_ids",), lambda row: row.allowed, _allowed),
    Processor(("bad_words",), lambda row: row.bad_words, _bad_words),
    Processor(("min_tokens",), _too_short, _min_tokens),
    Processor(("logit_bias",), lambda row: row.params.logit_bias, _logit_bias),
    Processor(("repetition_penalty",), lambda row: row.params.repetition_penalty != 1, _repetition),
    Processor(
        ("frequency_penalty", "presence_penalty"),
        lambda row: row.params.frequency_penalty or row.params.presence_penalty,
        _frequency_and_presence,
    ),
    Processor(("min_p",), lambda row: row.params.min_p and not row.params.greedy, _min_p),
    Processor(("top_k",), lambda row: row.params.top_k > 0 and not row.params.greedy, _top_k),
    Processor(("top_p",), lambda row: row.params.top_p < 1 and not row.params.greedy, _top_p),
    Processor(("temperature",), lambda row: row.params.temperature not in (0, 1), _temperature),
)
