"""The host's half of the fused samplers: it plans each row's work, and reads the results."""

import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..reference.ops.sample import NO_TOKEN, Logprob, SampleOutput, SampleSpec
from ..reference.sampling.alike_rows import AlikeRows
from ..reference.sampling.noise import BLOCK
from ..reference.sampling.sample_row import SampleRow
from ..reference.sampling.sampling_params import SamplingParams, normal_fp32
from .tensors import upload

#: Token ids times four must fit the noise's 32-bit counters.
MAX_VOCAB_SIZE = 2**30

#: A row's plan, eight bytes a field. `SamplePlan` in cpu/csrc/abi.h says what each means.
_SETTINGS = {
    "greedy": "q",
    "scale": "d",
    "min_p_offset": "d",
    "top_k": "q",
    "top_p": "d",
    "only_edited": "q",
    "processed": "q",
    "top": "q",
}
_STEP = {
    "key": "Q",
    "given": "q",
    "first_edit": "q",
    "edit_count": "q",
    "first_top": "q",
    "first_mask_word": "q",
}
PLAN_FIELDS = (*_SETTINGS, *_STEP)
#: A row's logprob report, in fp64. `SampleReport` in the same header describes it.
REPORT_FIELDS = ("logit", "rank", "peak", "mass", "top_count")

_pack_settings = struct.Struct("=" + "".join(_SETTINGS.values())).pack
_pack_step = struct.Struct("=" + "".join(_STEP.values())).pack
_KEY, _NO_REPORT, _NO_MASK = PLAN_FIELDS.index("key"), -1, -1


class _Request(NamedTuple):
    """A row that asked for logprobs."""

    row: int
    scale: float
    first_top: int


class Plan:
    """What the kernels are to do for each row of a batch."""

    def __init__(self, vocab_size: int) -> None:
        self.vocab_size = vocab_size
        self.records = bytearray()
        self.edit_ids = bytearray()
        self.edit_terms = bytearray()
        self.edit_count = 0
        self.masks = bytearray()
        self.requests: list[_Request] = []
        #: Room for every row's top tokens.
        self.top_count = 0

    @property
    def mask_words(self) -> int:
        return len(self.masks) // 4

    def add_draws(self, rows: Sequence[SampleRow]) -> None:
        if (
            isinstance(rows, AlikeRows)
            and rows.first.edits is None
            and rows.first.params.logprobs is None
        ):
            self._add_alike(rows)
            return
        params = None
        for index, row in enumerate(rows):
            if row.params is not params:
                params = row.params
                greedy, top = params.greedy, self._top(params.logprobs)
                settings = self._settings(params, top)
            edits = 0 if row.edits is None else len(row.edits.ids)
            key = 0 if greedy else row.key
            self.records += settings
            mask = _NO_MASK if row.mask is None else self._add_mask(row.mask)
            self.records += _pack_step(key, NO_TOKEN, self.edit_count, edits, self.top_count, mask)
            if row.edits is not None:
                self.edit_ids += row.edits.ids
                self.edit_terms += row.edits.terms
                self.edit_count += edits
            if top != _NO_REPORT:
                raw = row.params.logprobs_mode == "raw_logprobs"
                self._request(index, 1.0 if raw else row.params.inverse_temperature, top)

    def add_given(self, tokens: Sequence[int], top: int) -> None:
        top = self._top(top)
        settings = self._settings(SamplingParams(), top)
        for index, token in enumerate(tokens):
            self.records += settings + _pack_step(0, token, 0, 0, self.top_count, _NO_MASK)
            self._request(index, 1.0, top)

    def _add_alike(self, rows: AlikeRows) -> None:
        self.add_draws([rows.first])
        self.records *= len(rows)
        if (keys := rows.keys()) is not None:
            np.frombuffer(self.records, np.uint64)[_KEY :: len(PLAN_FIELDS)] = keys

    def _add_mask(self, mask: bytes) -> int:
        """Pads it to whole blocks, and returns the index of its first word."""
        first = self.mask_words
        self.masks += mask
        self.masks += bytes(-len(mask) % (BLOCK // 8))
        return first

    def _request(self, row: int, scale: float, top: int) -> None:
        self.requests.append(_Request(row, scale, self.top_count))
        self.top_count += top

    def _top(self, asked: int | None) -> int:
        if asked is None:
            return _NO_REPORT
        return self.vocab_size if asked == -1 else min(asked, self.vocab_size)

    def _settings(self, params: SamplingParams, top: int) -> bytes:
        greedy = params.greedy
        return _pack_settings(
            greedy,
            params.inverse_temperature,
            -math.inf if greedy else params.min_p_offset,
            params.top_k if 0 < params.top_k < self.vocab_size and not greedy else 0,
            1.0 if greedy else normal_fp32(params.top_p),  # flushed to 0, it would reject for ever
            params.allowed_token_ids is not None,
            params.logprobs_mode == "processed_logprobs",
            top,
        )


class Buffers(NamedTuple):
    """The kernels' inputs, then their outputs. What the plan has no use for is None."""

    plans: Tensor
    edit_ids: Tensor | None
    edit_terms: Tensor | None
    masks: Tensor | None
    tokens: Tensor
    reports: Tensor | None
    top_ids: Tensor | None
    top_logits: Tensor | None


class FusedSampler:
    """The sample op, given a `launch`. Only logprobs make the host wait for the device."""

    spec: SampleSpec

    def launch(self, logits: Tensor, plan: Plan, buffers: Buffers) -> None:
        raise NotImplementedError

    def sample(self, logits: Tensor, rows: Sequence[SampleRow]) -> SampleOutput:
        plan = Plan(self.spec.vocab_size)
        plan.add_draws(rows)
        return self._run(logits, plan, len(rows))

    def logprobs(self, logits: Tensor, tokens: Sequence[int], top: int) -> list[dict[int, Logprob]]:
        plan = Plan(self.spec.vocab_size)
        plan.add_given(tokens, top)
        return [report or {} for report in self._run(logits, plan, len(tokens)).logprobs]

    def _run(self, logits: Tensor, plan: Plan, rows: int) -> SampleOutput:
        device = logits.device
        output = SampleOutput(torch.empty(rows, dtype=torch.int64, device=device), [None] * rows)
        if not rows:
            return output

        def room(dtype: torch.dtype, *shape: int) -> Tensor | None:
            return torch.zeros(shape, dtype=dtype, device=device) if plan.requests else None

        buffers = Buffers(
            _upload(plan.records, torch.int64, device),
            _upload(plan.edit_ids, torch.int32, device) if plan.edit_count else None,
            _upload(plan.edit_terms, torch.float32, device) if plan.edit_count else None,
            _upload(plan.masks, torch.int32, device) if plan.masks else None,
            output.token_ids,
            room(torch.float64, rows, len(REPORT_FIELDS)),
            room(torch.int32, plan.top_count),
            room(torch.float32, plan.top_count),
        )
        self.launch(logits, plan, buffers)
        if plan.requests:
            _read_logprobs(plan, buffers, output.logprobs)
        return output


def _upload(data: bytearray, dtype: torch.dtype, device: torch.device) -> Tensor:
    tensor = torch.frombuffer(data, dtype=dtype)
    return (
        tensor if device.type == "cpu" else upload(torch.empty_like(tensor, device=device), tensor)
    )


def _read_logprobs(plan: Plan, buffers: Buffers, into: list[dict[int, Logprob] | None]) -> None:
    outputs = buffers.tokens, buffers.reports, buffers.top_ids, buffers.top_logits
    tokens, reports, top_ids, top_logits = (t.tolist() for t in outputs if t is not None)
    for row, scale, first in plan.requests:
        if tokens[row] == NO_TOKEN:
            continue
        logit, rank, peak, mass, top_count = reports[row]
        span = slice(first, first + int(top_count))
        top = sorted(zip(top_ids[span], top_logits[span], strict=True), key=_best_first)
        entries = [(int(rank), (tokens[row], logit)), *enumerate(top, 1)]
        into[row] = {
            token: Logprob(x if x == -math.inf else (x - peak) * scale - math.log(mass), place)
            for place, (token, x) in entries
        }


def _best_first(entry: tuple[int, float]) -> tuple[float, int]:
    token, logit = entry
    return -logit, token
