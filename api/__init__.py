"""LLM inference kernels that are checked against a PyTorch reference, and a small engine."""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = [
    "LLM",
    "AtMost",
    "ClampedSwiGLU",
    "CompletionOutput",
    "Experts",
    "Kernel",
    "Linear",
    "Logprob",
    "MultipleOf",
    "OneOf",
    "PagedKVCache",
    "RequestOutput",
    "SamplingParams",
    "UnsupportedError",
    "diffusion",
    "grouped_topk",
    "notices",
    "paged_attention",
    "plugin",
    "quantized_weight",
    "sample",
    "use_experts",
]

if TYPE_CHECKING:
    from . import diffusion, plugin
    from .engine.llm import LLM
    from .engine.runtime.outputs import CompletionOutput, RequestOutput
    from .integrations.transformers import use_experts
    from .ops.layers.experts import Experts
    from .ops.layers.kv_cache import PagedKVCache, paged_attention
    from .ops.layers.linear import Linear
    from .ops.layers.route import grouped_topk
    from .ops.layers.sample import sample
    from .ops.quantized import quantized_weight
    from .reference.ops.activation import ClampedSwiGLU
    from .reference.ops.sample import Logprob
    from .reference.sampling.sampling_params import SamplingParams
    from .registry import AtMost, Kernel, MultipleOf, OneOf, UnsupportedError, notices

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
    "UnsupportedError": ".registry",
    "grouped_topk": ".ops.layers.route",
    "notices": ".registry",
    "paged_attention": ".ops.layers.kv_cache",
    "quantized_weight": ".ops.quantized",
    "sample": ".ops.layers.sample",
    "use_experts": ".integrations.transformers",
}


def __getattr__(name: str) -> object:
    if name in ("diffusion", "plugin"):
        return import_module(f".{name}", __name__)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(_HOMES[name], __name__), name)
    return value


def __dir__() -> list[str]:
    return __all__
