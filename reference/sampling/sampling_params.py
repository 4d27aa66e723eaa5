"""What a request may ask of the sampler, under vLLM's names."""

import difflib
import functools
import json
import math
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, ClassVar, Self

import torch

from .structured_outputs import StructuredOutputsParams, constraint

MAX_N = 16384
MAX_STRINGS = 16384
MAX_TOKEN_IDS = 1 << 22
FP32_MAX = torch.finfo(torch.float32).max
FP32_TINY = torch.finfo(torch.float32).tiny

#: What to use in place of the fields that only vLLM has.
_INSTEAD = {
    "best_of": "use n, and choose by cumulative_logprob",
    "guided_decoding": "use structured_outputs",
    "logits_processors": "see logit_bias, bad_words and structured_outputs",
    "truncate_prompt_tokens": "cut the prompt's token ids yourself",
}


@dataclass(kw_only=True, unsafe_hash=True)
class SamplingParams:
    """How to choose a request's tokens, and when to stop. A bad value raises `ValueError`.

    Lists are kept as tuples, and a seed of -1 as None. docs/sampling.md describes each field.
    A field may be assigned, as in vLLM. Its value is checked then, and how it fits the others by
    `dataclasses.replace`, with which `LLM` takes its own copy.
    """

    n: int = 1
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] | None = None
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[str] | None = None
    structured_outputs: StructuredOutputsParams | None = None
    min_tokens: int = 0
    max_tokens: int | None = 16
    seed: int | None = None
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    logprobs_mode: str = "raw_logprobs"
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    detokenize: bool = True

    if TYPE_CHECKING:
        #: The fields' JSON, as a tensor of bytes: one compiled graph can then take any params.
        _encoded: ClassVar[torch.Tensor]

    def __new__(cls, *_: Any, **given: Any) -> Self:
        for name in given:
            if name not in _CHECKS:
                raise _no_such_field(name)
        return super().__new__(cls)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in _CHECKS:
            raise _no_such_field(name)
        value = _CHECKS[name](name, value)
        object.__setattr__(self, name, None if name == "seed" and value == -1 else value)
        if hasattr(self, "_encoded"):
            self._encode()

    def __post_init__(self) -> None:
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise ValueError(
                f"min_tokens must be at most max_tokens ({self.max_tokens}), not {self.min_tokens}"
            )
        if self.greedy and self.n > 1:
            raise ValueError(f"n must be 1 when temperature is 0, not {self.n}")
        if self.stop and not self.detokenize:
            raise ValueError("stop strings need detokenize=True")
        self._encode()

    def _encode(self) -> None:
        encoded = torch.frombuffer(bytearray(json.dumps(as_data(self)), "ascii"), dtype=torch.uint8)
        object.__setattr__(self, "_encoded", encoded)

    @property
    def greedy(self) -> bool:
        return self.temperature == 0

    @property
    def inverse_temperature(self) -> float:
        """1 / temperature, held to fp32's normal range; 1 when greedy."""
        return 1.0 if self.greedy else normal_fp32(1 / self.temperature)

    @property
    def min_p_offset(self) -> float:
        """Added to the best logit, this gives the lowest logit that `min_p` keeps."""
        offset = self.temperature * math.log(self.min_p) if self.min_p else -math.inf
        return offset if offset >= -FP32_MAX else -math.inf


def _no_such_field(name: str) -> ValueError:
    near = difflib.get_close_matches(name, _CHECKS, n=1, cutoff=0.7)
    hint = f"did you mean {near[0]}?" if near else "docs/sampling.md lists the fields"
    return ValueError(f"SamplingParams has no {name}; {_INSTEAD.get(name, hint)}")


def as_data(params: SamplingParams) -> dict[str, Any]:
    """The fields, for JSON."""
    values = {field.name: getattr(params, field.name) for field in fields(SamplingParams)}
    structured = params.structured_outputs
    return values | {"structured_outputs": structured and structured.as_data()}


def from_data(values: Mapping[str, Any]) -> SamplingParams:
    """Undoes `as_data` after a trip through JSON, which turns token ids into strings as keys."""
    biases = {int(token): bias for token, bias in (values["logit_bias"] or {}).items()}
    return SamplingParams(**{**values, "logit_bias": biases or None})


@functools.lru_cache(maxsize=256)
def from_json(text: bytes) -> SamplingParams:
    return from_data(json.loads(text))


def normal_fp32(value: float) -> float:
    """The nearest value to a positive one that fp32 would neither flush nor overflow."""
    return min(max(value, FP32_TINY), FP32_MAX)


def integer(name: str, value: Any, low: int, high: int = 2**63 - 1) -> int:
    whole = type(value) is int or (isinstance(value, Integral) and not isinstance(value, bool))
    if not whole or not low <= value <= high:
        span = f"of at least {low}" if high == 2**63 - 1 else f"from {low} to {high}"
        raise ValueError(f"{name} must be an integer {span}, not {reprlib.repr(value)}")
    return int(value)


def token_ids(name: str, value: Any, vocab_size: int = 2**31) -> tuple[int, ...]:
    ids = tuple(_items(name, value, MAX_TOKEN_IDS))
    if ids and set(map(type, ids)) == {int} and min(ids) >= 0 and max(ids) < vocab_size:
        return ids
    return tuple(integer(f"each token id in {name}", item, 0, vocab_size - 1) for item in ids)


Check = Callable[[str, Any], Any]


def _items(name: str, value: Any, limit: int) -> list[Any]:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        raise ValueError(f"{name} must be a list, not {type(value).__name__}")
    items = [item for _, item in zip(range(limit + 1), value, strict=False)]
    if len(items) > limit:
        raise ValueError(f"{name} must have at most {limit} items")
    return items


def _integer(low: int, high: int = 2**63 - 1) -> Check:
    return lambda name, value: integer(name, value, low, high)


def _number(span: str, allows: Callable[[Any], bool]) -> Check:
    def check(name: str, value: Any) -> float:
        real = isinstance(value, Real) and not isinstance(value, bool)
        if real and hasattr(value, "item"):
            value = value.item()  # numpy would compare in fp16, where FP32_MAX is infinite
        if not (real and abs(value) <= FP32_MAX and allows(value)):
            raise ValueError(f"{name} must be a finite number {span}, not {reprlib.repr(value)}")
        return float(value)

    return check


def _optional(check: Check, absent: object = None) -> Check:
    return lambda name, value: absent if value is None else check(name, value)


def _flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"{name} must be True or False, not {reprlib.repr(value)}")
    return value


def _strings(name: str, value: Any) -> tuple[str, ...]:
    strings = tuple(_items(name, [value] if isinstance(value, str) else value, MAX_STRINGS))
    for string in strings:
        if not isinstance(string, str) or not string:
            raise ValueError(
                f"{name} must hold strings that are not empty, not {reprlib.repr(string)}"
            )
    return strings


def _allowed(name: str, value: Any) -> tuple[int, ...]:
    if not (ids := token_ids(name, value)):
        raise ValueError(f"{name} must not be empty; use None to allow every token")
    return ids


def _biases(name: str, value: Any) -> dict[int, float]:
    if not isinstance(value, Mapping):
        raise ValueError(f"{name} must map token ids to numbers, not be {type(value).__name__}")
    bias = _number("within fp32's range", lambda _: True)
    return {token: bias(f"{name}[{token}]", value[token]) for token in token_ids(name, list(value))}


def _mode(name: str, value: Any) -> str:
    if value not in ("raw_logprobs", "processed_logprobs"):
        raise ValueError(
            f"{name} must be 'raw_logprobs' or 'processed_logprobs', not {reprlib.repr(value)}"
        )
    return str(value)


_PENALTY = _number("from -2 to 2", lambda x: -2 <= x <= 2)
_CHECKS: dict[str, Check] = {
    "n": _integer(1, MAX_N),
    "temperature": _number("of at least 0", lambda x: x >= 0),
    "top_k": _integer(-1),
    "top_p": _number("above 0 and at most 1", lambda x: 0 < x <= 1),
    "min_p": _number("from 0 to 1", lambda x: 0 <= x <= 1),
    "presence_penalty": _PENALTY,
    "frequency_penalty": _PENALTY,
    "repetition_penalty": _number("above 0", lambda x: x > 0),
    "logit_bias": _optional(_biases),
    "allowed_token_ids": _optional(_allowed),
    "bad_words": _optional(_strings, ()),
    "structured_outputs": _optional(constraint),
    "min_tokens": _integer(0),
    "max_tokens": _optional(_integer(1)),
    "seed": _optional(_integer(-(2**63), 2**64 - 1)),
    "stop": _optional(_strings, ()),
    "stop_token_ids": _optional(token_ids, ()),
    "ignore_eos": _flag,
    "logprobs": _optional(_integer(-1)),
    "prompt_logprobs": _optional(_integer(-1)),
    "logprobs_mode": _mode,
    "skip_special_tokens": _flag,
    "include_stop_str_in_output": _flag,
    "detokenize": _flag,
}
