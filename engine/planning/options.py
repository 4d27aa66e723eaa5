"""The arguments of `LLM`, checked before any file is read."""

import difflib
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any

import torch

from ...ops import checks
from ...reference.formats.kv_formats import kv_format
from ...reference.sampling.sampling_params import integer
from ...registry import UnsupportedError, warn_once
from ..checkpoint.quantization import GGUF, METHODS
from .defaults import DEFAULT_BATCHED_TOKENS, DEFAULT_SEQS
from .speculation import SpeculativeConfig, speculation
from .vllm_arguments import HARMLESS, LACKING

SkipLayers = Iterable[int | str] | int | str | None

_MOST_IN_A_STEP = 1 << 20
_DEVICES = "use auto, cpu, cuda or cuda:N"

_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
_DTYPE_ALIASES = {
    "bf16": "bfloat16",
    "fp16": "float16",
    "half": "float16",
    "fp32": "float32",
    "float": "float32",
}


@dataclass(frozen=True, kw_only=True)
class Options:
    device: str | torch.device = "auto"
    dtype: str | torch.dtype = "auto"
    backend: str = "auto"
    quantization: str | None = None
    kv_cache_dtype: str = "auto"
    kv_cache_dtype_skip_layers: SkipLayers = None
    kv_cache_memory_bytes: int | None = None
    max_model_len: int | None = None
    max_num_batched_tokens: int = DEFAULT_BATCHED_TOKENS
    enable_prefix_caching: bool = True
    tensor_parallel_size: int = 1
    debug: str | None = None
    op_backends: Mapping[str, str] | None = None
    max_num_seqs: int = DEFAULT_SEQS
    generation_config: str | os.PathLike[str] = "auto"
    disable_log_stats: bool = True
    enable_logging_iteration_details: bool = False
    enable_mfu_metrics: bool = False
    seed: int | None = None
    revision: str | None = None
    tokenizer: str | os.PathLike[str] | None = None
    tokenizer_revision: str | None = None
    chat_template: str | os.PathLike[str] | None = None
    enforce_eager: bool = False
    gpu_memory_utilization: float | None = None
    speculative_config: SpeculativeConfig = "auto"

    def __post_init__(self) -> None:
        if not re.fullmatch(r"auto|cpu(:0)?|cuda(:(0|[1-9][0-9]?))?", str(self.device)):
            if str(self.device).partition(":")[0] not in ("xpu", "mps"):
                raise ValueError(f"unknown device {self.device!r}; {_DEVICES}")
            raise UnsupportedError(f"the engine does not run on {self.device}; {_DEVICES}")
        self.resolve_dtype(None)
        if self.quantization not in (*METHODS, GGUF):
            checks.quantization(self.quantization)
        kv_format(self.kv_cache_dtype)
        speculation(self.speculative_config, invariant=True)
        if isinstance(self.kv_cache_dtype_skip_layers, Iterator):
            object.__setattr__(
                self, "kv_cache_dtype_skip_layers", list(self.kv_cache_dtype_skip_layers)
            )
        for name in ("max_model_len", "seed"):
            if getattr(self, name) == -1:
                object.__setattr__(self, name, None)
        if self.seed is not None:
            object.__setattr__(self, "seed", integer("seed", self.seed, -(2**63), 2**64 - 1))
        for name in ("revision", "tokenizer", "tokenizer_revision", "chat_template"):
            kind = str if name.endswith("revision") else str | os.PathLike
            if (value := getattr(self, name)) is not None and not (
                isinstance(value, kind) and value
            ):
                raise ValueError(f"{name} must be a string that is not empty, not {value!r:.40}")
        if (share := self.gpu_memory_utilization) is not None and (
            isinstance(share, bool) or not isinstance(share, Real) or not 0 < share <= 1
        ):
            raise ValueError(f"gpu_memory_utilization must be above 0 and at most 1, not {share!r}")
        for name in ("kv_cache_memory_bytes", "max_model_len"):
            if getattr(self, name) is not None:
                checks.positive_int(name, getattr(self, name))
        for name in ("max_num_batched_tokens", "max_num_seqs"):
            if checks.positive_int(name, getattr(self, name)) > _MOST_IN_A_STEP:
                raise ValueError(f"{name} must be at most {_MOST_IN_A_STEP}")
        for field in fields(self):
            if field.type is bool and getattr(self, field.name) not in (True, False):
                raise ValueError(f"{field.name} must be True or False")
        ranks = checks.positive_int("tensor_parallel_size", self.tensor_parallel_size)
        folder = self.generation_config
        if not isinstance(folder, str | os.PathLike) or not (
            folder in ("auto", "vllm") or os.path.isdir(folder)
        ):
            raise ValueError(
                f"generation_config must be 'auto', 'vllm' or a folder, not {folder!r}"
            )
        if self.debug not in (None, "shadow"):
            raise ValueError(f"unknown debug mode {self.debug!r}; use None or 'shadow'")
        if self.debug and (ranks > 1 or str(self.device).startswith("cuda")):
            raise UnsupportedError("shadow mode runs only on the CPU, and in one process")

    def as_data(self) -> dict[str, Any]:
        """The arguments that make an equal object, in JSON's types."""
        data = vars(self) | {"device": str(self.device), "dtype": str(self.dtype)}
        plain: dict[str, Any] = json.loads(json.dumps(data, default=_plain))
        return plain

    @property
    def logs_stats(self) -> bool:
        extras = self.enable_logging_iteration_details or self.enable_mfu_metrics
        return extras or not self.disable_log_stats

    def resolve_dtype(self, stored: torch.dtype | None) -> torch.dtype:
        """The dtype to run in, given the checkpoint's where that is known."""
        if self.dtype == "auto":
            return _DTYPES.get(str(stored).removeprefix("torch."), torch.bfloat16)
        name = str(self.dtype).removeprefix("torch.")
        if (dtype := _DTYPES.get(_DTYPE_ALIASES.get(name, name))) is None:
            raise ValueError(
                f"unknown dtype {self.dtype!r}; choose from auto, {', '.join(_DTYPES)}"
            )
        return dtype


def check_others(
    others: Mapping[str, Any], taken: Iterable[str], spelled: Callable[[str], str] = str
) -> None:
    """Refuses each argument that is not among those `taken`, unless it is harmless."""
    for name, value in others.items():
        unset = value is None or value is False or (isinstance(value, Mapping | list) and not value)
        if name in HARMLESS:
            if not unset:
                warn_once(f"{spelled(name)} has no effect: {HARMLESS[name]}.")
        elif name not in LACKING:
            near = difflib.get_close_matches(name, [*taken], n=1, cutoff=0.8)
            hint = f"did you mean {near[0]}?" if near else "docs/python.md lists those that exist"
            raise ValueError(f"verikern has no argument {name}; {hint}")
        elif not unset and str(value) not in LACKING[name].neutral:
            advice = LACKING[name].advice or "leave it out"
            raise UnsupportedError(f"vLLM's {spelled(name)} is not implemented; {advice}")


def _plain(value: Any) -> object:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):  # NumPy's integers and arrays
        return value.tolist()
    return dict(value) if isinstance(value, Mapping) else list(value)
