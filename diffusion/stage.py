"""The denoising stage: decides what each request runs with, and reports what it did."""

import contextlib
import threading
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from ..accelerated.cuda.graph_cache import GraphCounts
from ..registry import warn_once
from ..registry.forks import after_fork
from . import guidance, step_cache
from .extra import require
from .families import family_named
from .graphed import GraphedTransformer
from .padding import TEXT_BUCKETS
from .steps import StepCounter


@dataclass(frozen=True)
class RequestStats:
    """What one request did. The last four count calls of the transformer under graphs."""

    #: Whether Cache-DiT was in effect.
    cache_dit: bool
    #: Steps in which every block ran, and steps in which Cache-DiT left some out.
    computed_steps: int
    skipped_steps: int
    skipped_blocks: int
    #: Calls that were replayed, and the graphs that those replays launched.
    replays: int
    segments: int
    #: Calls that ran eagerly, and those of them that were then captured.
    misses: int
    captures: int


class DenoisingStage:
    """Runs a diffusers DiT, Flux or QwenImage pipeline, and leaves it as it was.

    `cache_dit` is a bool or a `cache_dit.DBCacheConfig`; `VERIKERN_CACHE_DIT=1` also requests it.
    It stays off if `breakable_cuda_graph` is set, as a graph would repeat one step's skipping.
    Under graphs, text is padded to the smallest of `text_buckets` that holds it.
    """

    def __init__(
        self,
        pipeline: Any,
        cache_dit: step_cache.Setting = False,
        breakable_cuda_graph: bool = False,
        *,
        text_buckets: Sequence[int] = TEXT_BUCKETS,
    ) -> None:
        require("diffusers")
        if not hasattr(type(pipeline), "components"):
            raise ValueError(f"pipeline must be a loaded diffusers pipeline, not {pipeline!r:.80}")
        self._family = family_named(*(base.__name__ for base in type(pipeline).__mro__))
        step_cache.check_setting(cache_dit)
        if not isinstance(breakable_cuda_graph, bool):
            raise ValueError(f"breakable_cuda_graph must be a bool, not {breakable_cuda_graph!r}")
        if not isinstance(text_buckets, Sequence) or not all(
            type(size) is int and size > 0 for size in text_buckets
        ):
            raise ValueError(f"text_buckets must be positive integers, not {text_buckets!r}")
        self.pipeline = pipeline
        #: Of the last request, if it finished.
        self.stats: RequestStats | None = None
        self._cache_dit = cache_dit
        self._graphed = (
            GraphedTransformer(self._family, tuple(text_buckets)) if breakable_cuda_graph else None
        )
        self._lock = threading.Lock()
        self._torn = False
        after_fork(self, DenoisingStage._note_fork)
        if cache_dit and not breakable_cuda_graph:
            self._cache_config(None)  # refuses now what every request would

    def __call__(
        self, *args: Any, cache_dit: step_cache.Setting | None = None, **kwargs: Any
    ) -> Any:
        """The pipeline's own arguments and result. `cache_dit` decides for this request alone."""
        if self._torn:
            raise RuntimeError(
                "this process was forked during a request, which left the pipeline half changed; "
                "fork between requests, or load the pipeline again"
            )
        with self._lock, contextlib.ExitStack() as stack:
            self.stats = None
            transformer = self.pipeline.transformer
            step_cache.refuse_if_mounted(transformer)
            config, graphs, skippable = self._cache_config(cache_dit), GraphCounts(), []
            if self._graphed:
                graphs = stack.enter_context(self._graphed.mounted(transformer))
            elif config:
                guidance.fit_caches(config, self._family, self.pipeline, args, kwargs)
                skippable = self._family.blocks(transformer)
                stack.enter_context(step_cache.mounted(transformer, config))
            steps = StepCounter(self.pipeline, skippable)
            stack.enter_context(steps.watching())
            result = self.pipeline(*args, **kwargs)
            if config:
                guidance.check_caches(config, steps)
            self.stats = RequestStats(
                bool(config),
                steps.computed_steps,
                steps.skipped_steps,
                steps.skipped_blocks,
                **asdict(graphs),
            )
            return result

    def _note_fork(self) -> None:
        self._torn = not self._lock.acquire(blocking=False)
        if not self._torn:
            self._lock.release()

    def _cache_config(self, by_request: step_cache.Setting | None) -> Any:
        """The config that is in effect, or None. Every route to Cache-DiT comes through here."""
        setting = step_cache.requested(self._cache_dit, by_request)
        if not setting:
            return None
        if self._graphed:
            warn_once(
                "Cache-DiT was requested but is disabled because breakable CUDA graphs are enabled."
            )
            return None
        return step_cache.config_for(setting, len(self._family.blocks(self.pipeline.transformer)))
