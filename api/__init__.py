"""LLM inference kernels that are checked against a PyTorch reference, and a small engine."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from . import diffusion as diffusion
    from . import events as events
    from . import plugin as plugin
    from .engine.llm import LLM as LLM
    from .engine.runtime.outputs import CompletionOutput as CompletionOutput
    from .engine.runtime.outputs import RequestOutput as RequestOutput
    from .integrations.transformers import use_experts as use_experts
    from .ops.layers.experts import Experts as Experts
    from .ops.layers.kv_cache import PagedKVCache as PagedKVCache
    from .ops.layers.kv_cache import paged_attention as paged_attention
    from .ops.layers.linear import Linear as Linear
    from .ops.layers.route import grouped_topk as grouped_topk
    from .ops.layers.sample import sample as sample
    from .ops.quantized import quantized_weight as quantized_weight
    from .reference.ops.activation import ClampedSwiGLU as ClampedSwiGLU
    from .reference.ops.sample import Logprob as Logprob
    from .reference.sampling.sampling_params import SamplingParams as SamplingParams
    from .reference.sampling.structured_outputs import (
        StructuredOutputsParams as StructuredOutputsParams,
    )
    from .registry import AtMost as AtMost
    from .registry import Kernel as Kernel
    from .registry import MultipleOf as MultipleOf
    from .registry import OneOf as OneOf
    from .registry import UnsupportedError as UnsupportedError
    from .registry import notices as notices

# Imported on first use, so that the command can print help or take Ctrl-C before torch has loaded.
_HOMES = {
    "LLM": ".engine.llm",
    "AtMost": ".registry",
    "ClampedSwiGLU": ".reference.ops.activation",
    "CompletionOutput": ".engine.runtime.outputs",
    "Experts": ".ops.layers.experts",
    "Kernel": ".registry",
    "Linear": ".ops.layers.linear",
    "Logprob": ".reference.ops.sample",
    "MultipleOf": ".registry",
    "OneOf": ".registry",
    "PagedKVCache": ".ops.layers.kv_cache",
    "RequestOutput": ".engine.runtime.outputs",
    "SamplingParams": ".reference.sampling.sampling_params",
    "StructuredOutputsParams": ".reference.sampling.structured_outputs",
    "UnsupportedError": ".registry",
    "grouped_topk": ".ops.layers.route",
    "notices": ".registry",
    "paged_attention": ".ops.layers.kv_cache",
    "quantized_weight": ".ops.quantized",
    "sample": ".ops.layers.sample",
    "use_experts": ".integrations.transformers",
}
_MODULES = "diffusion", "events", "plugin"

if not TYPE_CHECKING:  # a type checker cannot compute it, and goes by the imports above
    __all__ = [*_HOMES, *_MODULES]

    def __dir__() -> list[str]:
        return __all__


def __getattr__(name: str) -> object:
    if name in _MODULES:
        return import_module(f".{name}", __name__)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(_HOMES[name], __name__), name)
    return value
