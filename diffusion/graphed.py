"""Runs a pipeline's transformer through breakable graphs, for one request at a time."""

import contextlib
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from ..accelerated.cuda.breakable import eager_on_graph
from ..accelerated.cuda.capture import Capturer, CudaCapturer
from ..accelerated.cuda.graph_cache import GraphCache, GraphCounts, warn_eager
from .families import Family
from .padding import to_bucket
from .patching import replaced

#: By device type.
CAPTURERS: dict[str, Callable[[torch.device], Capturer]] = {"cuda": CudaCapturer}


class GraphedTransformer:
    def __init__(self, family: Family, text_buckets: Sequence[int]) -> None:
        self._family, self._buckets = family, text_buckets
        self._graphs: GraphCache | None = None
        self._captured_from: list[object] = []

    @contextlib.contextmanager
    def mounted(self, transformer: Any) -> Iterator[GraphCounts]:
        """Gives the request's counts, which stay at zero if graphs cannot be used."""
        if cause := _obstacle(transformer):
            self._graphs, self._captured_from = None, []
            warn_eager(cause)
            yield GraphCounts()
            return
        graphs, padder = self._graphs_of(transformer), self._family.padder
        graphs.counts = GraphCounts()

        def forward(*args: Any, **kwargs: Any) -> Any:
            return graphs(*args, **to_bucket(kwargs, padder, self._buckets) if padder else kwargs)

        with contextlib.ExitStack() as stack:
            stack.enter_context(replaced(transformer, "forward", forward))
            for module in map(transformer.get_submodule, self._family.eager_modules):
                stack.enter_context(replaced(module, "forward", eager_on_graph(module.forward)))
            yield graphs.counts

    def _graphs_of(self, transformer: Any) -> GraphCache:
        state = _baked_in(transformer)
        if self._graphs is None or state != self._captured_from:
            device = transformer.device
            self._graphs = GraphCache(transformer.forward, CAPTURERS[device.type](device), device)
            self._captured_from = state
        return self._graphs


def _baked_in(transformer: Any) -> list[object]:
    """What a graph holds of the model: its code and settings, and where its weights are."""
    tensors = itertools.chain(transformer.parameters(), transformer.buffers())
    return [
        *(module.forward for module in transformer.modules()),
        *_processors(transformer),
        *map(_settings, (*transformer.modules(), *_processors(transformer))),
        *((tensor.data_ptr(), tensor.dtype) for tensor in tensors),
    ]


def _settings(part: object) -> list[object]:
    """Its numbers, such as an IP-Adapter's scales, which become constants of a graph's kernels."""
    return [leaf for leaf in tree_leaves([*vars(part).values()]) if isinstance(leaf, int | float)]


def _obstacle(transformer: Any) -> str | None:
    """Why a replay would not do what the transformer does."""
    device, modules = transformer.device.type, list(transformer.modules())
    if device not in CAPTURERS:
        return f"the transformer is on the {device.upper()}, not a GPU"
    if any(_is_wrapped(module) for module in modules) or any(map(_has_hooks, modules[1:])):
        return "the transformer is hooked, offloaded or compiled"
    if getattr(transformer, "peft_config", None):
        return "the transformer has adapters; fuse and unload them"
    if transformer.training:
        return "the transformer is in training mode; call its eval()"
    if torch.is_autocast_enabled(device):
        return "autocast is on"
    if any(_attention_backend(each) != "native" for each in _processors(transformer)):
        return "the transformer's attention backend is not the native one"
    return None


def _attention_backend(processor: object) -> object:
    """One that names none follows `diffusers.attention_backend` and DIFFUSERS_ATTN_BACKEND."""
    from diffusers.models.attention_dispatch import _AttentionBackendRegistry

    default, _ = _AttentionBackendRegistry.get_active_backend()
    return getattr(processor, "_attention_backend", "native") or default


def _is_wrapped(module: torch.nn.Module) -> bool:
    return not inspect.ismethod(module.forward) or module._compiled_call_impl is not None


def _has_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def _processors(transformer: torch.nn.Module) -> list[object]:
    return [module.processor for module in transformer.modules() if hasattr(module, "processor")]
