import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...reference.ops.sample import Logprob, SampleOutput, SampleSpec
from ...reference.sampling import sampling_params
from ...reference.sampling.alike_rows import AlikeRows
from ...reference.sampling.sample_row import SampleRow, draw_seeds
from ...reference.sampling.sampling_params import SamplingParams
from ...registry import UnsupportedError
from ...registry.selection import check_backend_name
from .. import checks
from ..catalog import default_backend, select
from ..definitions import DEFINITIONS, SampleKernel
from .tracing import OPS, custom_op, traced

Histories = Tensor | Sequence[Sequence[int]]


class Sampler:
    """The sampler for one vocabulary, dtype and device; `backend` names the one chosen."""

    def __init__(
        self,
        vocab_size: int,
        dtype: torch.dtype,
        device: torch.device | str,
        backend: str = "auto",
    ) -> None:
        spec = SampleSpec(checks.positive_int("vocab_size", vocab_size), checks.float_dtype(dtype))
        self._device = checks.usable_device(device)
        chosen = select(spec, self._device, backend).require()
        self.backend = chosen.backend
        self._kernel: SampleKernel = chosen.factory(spec, self._device)

    def __call__(self, logits: Tensor, rows: Sequence[SampleRow]) -> SampleOutput:
        """The next token of each row, from `logits` [rows, vocab]. The caller appends them."""
        vocab_size = self._kernel.spec.vocab_size
        distinct = [rows.first] if isinstance(rows, AlikeRows) else rows
        if {row.vocab_size for row in distinct} - {vocab_size}:
            raise ValueError(f"rows must be made for a vocab_size of {vocab_size}")
        return self._kernel.sample(self._checked(logits, len(rows)), rows)

    def logprobs(
        self, logits: Tensor, token_ids: Sequence[int], top: int
    ) -> list[dict[int, Logprob]]:
        """For each row, the raw logprob of its given token and of the `top` best (-1: all)."""
        tokens = sampling_params.token_ids("token_ids", token_ids, self._kernel.spec.vocab_size)
        top = sampling_params.integer("top", top, -1)
        return self._kernel.logprobs(self._checked(logits, len(tokens)), tokens, top)

    def _checked(self, logits: Tensor, rows: int) -> Tensor:
        operand = DEFINITIONS["sample"].operands["logits"]
        return operand.checked("logits", logits, self._kernel.spec, self._device, {"rows": rows})


def sample(
    logits: Tensor,
    params: SamplingParams | Sequence[SamplingParams],
    positions: Tensor | Sequence[int] | None = None,
    prompt_token_ids: Histories | None = None,
    output_token_ids: Histories | None = None,
    backend: str = "auto",
) -> SampleOutput:
    """Draws one token from each row of `logits` [rows, vocab], which it does not change.

    `params` is one for all rows, or one for each. The penalties and `min_tokens` read each row's
    prompt and output so far. The noise depends on the seed and the position, which defaults to the
    length of the output: a seeded caller advances one or the other between steps.
    """
    if torch.compiler.is_compiling():
        each = [params] if isinstance(params, SamplingParams) else params
        if any(p.logprobs is not None for p in each):
            raise UnsupportedError(
                "logprobs are Python objects, which a compiled graph cannot hold"
            )
        tensors = traced(logits, positions, prompt_token_ids, output_token_ids)
        tokens = OPS.sample(*tensors, [p._encoded for p in each], each is not params, backend)
        return SampleOutput(tokens, [None] * logits.shape[0])
    logits = checks.floats("logits", logits, ("rows", "vocab_size"))
    count, vocab_size = logits.shape
    check_backend_name(backend)
    sampler = _sampler(vocab_size, logits.dtype, logits.device, backend, default_backend())
    histories = positions, prompt_token_ids, output_token_ids
    each = params if isinstance(params, Sequence) else [params]
    if any(getattr(p, "structured_outputs", None) for p in each):
        raise ValueError("structured_outputs needs a tokenizer; use LLM")
    if not isinstance(params, SamplingParams):
        params = _per_row("params", params, count)
    elif count and all(history is None for history in histories):
        return sampler(logits, AlikeRows(params, vocab_size, count))
    else:
        params = [params] * count
    return sampler(logits, _rows(params, vocab_size, *histories))


@custom_op(
    "sample(Tensor logits, Tensor? positions, Tensor? prompt_token_ids, Tensor? output_token_ids,"
    " Tensor[] params, bool shared, str backend) -> Tensor",
    lambda logits, *_: logits.new_empty(logits.shape[0], dtype=torch.int64),
    torch.Tag.nondeterministic_seeded,
)
def _sample(logits: Tensor, *arguments: Any) -> Tensor:
    positions, prompts, outputs, described, shared, backend = arguments
    each = [sampling_params.from_json(p.numpy().tobytes()) for p in described]
    return sample(
        logits, each[0] if shared else each, positions, prompts, outputs, backend
    ).token_ids


@functools.lru_cache(maxsize=64)
def _sampler(
    vocab_size: int, dtype: torch.dtype, device: torch.device, backend: str, _default: str
) -> Sampler:
    return Sampler(vocab_size, dtype, device, backend)


def _rows(
    params: Sequence[SamplingParams],
    vocab_size: int,
    positions: Tensor | Sequence[int] | None,
    prompts: Histories | None,
    outputs: Histories | None,
) -> list[SampleRow]:
    count = len(params)
    if not all(isinstance(p, SamplingParams) for p in params):
        raise ValueError("params must be one SamplingParams, or one for each row")
    fresh = iter(draw_seeds(sum(p.seed is None and not p.greedy for p in params)))
    seeds = [0 if p.greedy else next(fresh) if p.seed is None else p.seed for p in params]
    each_prompt = [()] * count if prompts is None else _per_row("prompt_token_ids", prompts, count)
    rows = [
        SampleRow(p, vocab_size, prompt, seed=seed)
        for p, prompt, seed in zip(params, each_prompt, seeds, strict=True)
    ]
    if outputs is not None:
        for row, output in zip(rows, _per_row("output_token_ids", outputs, count), strict=True):
            for token in sampling_params.token_ids("output_token_ids", output, vocab_size):
                row.append(token)
    if positions is not None:
        for row, position in zip(rows, _per_row("positions", positions, count), strict=True):
            row.position = sampling_params.integer("each of positions", position, 0)
    return rows


def _per_row(name: str, value: Any, count: int) -> Sequence[Any]:
    value = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(value, Sequence) or len(value) != count:
        raise ValueError(f"{name} must have one entry for each of the {count} rows")
    return value
