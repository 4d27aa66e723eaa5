"""A function's breakable graphs, one for each shape of call."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from ...registry import warn_once
from .breakable import BreakableGraph
from .capture import Capturer

MAX_ENTRIES = 32

_CONSTANTS = (type(None), bool, int, float, str, torch.dtype, torch.device)


@dataclass
class GraphCounts:
    #: Calls that were replayed, and the graphs that those replays launched.
    replays: int = 0
    segments: int = 0
    #: Calls that ran eagerly, and those of them that were then captured.
    misses: int = 0
    captures: int = 0


@dataclass(frozen=True)
class _Entry:
    inputs: list[Any]
    graph: BreakableGraph


class GraphCache:
    """Calls `function`, which has no side effects, by replaying it where it can.

    A call's key is its tensors' shapes and dtypes, and its other arguments' values. A miss runs
    eagerly and is then captured, while there is room. Nothing is evicted, as a capture costs more
    than many replays save.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        capturer: Capturer,
        device: torch.device,
        max_entries: int = MAX_ENTRIES,
    ) -> None:
        self._function, self._capturer, self._device = function, capturer, device
        self._max_entries = max_entries
        self._entries: dict[Hashable, _Entry | None] = {}  # None: its capture failed
        self.counts = GraphCounts()

    @torch.no_grad()
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        leaves, layout = tree_flatten((args, dict(sorted(kwargs.items()))))
        key = self._key(leaves, repr(layout))
        if entry := self._entries.get(key):
            for static, leaf in zip(entry.inputs, leaves, strict=True):
                if isinstance(leaf, torch.Tensor):
                    static.copy_(leaf)
            self.counts.replays += 1
            self.counts.segments += entry.graph.segments
            return entry.graph.replay()

        def run(inputs: list[Any]) -> Any:
            positional, named = tree_unflatten(inputs, layout)
            return self._function(*positional, **named)

        self.counts.misses += 1
        # Laid out as a replay's are, so that a miss runs the same kernels and gives the same bits.
        result = run(_copies(leaves))
        if key is not None and key not in self._entries:
            self._capture(key, run, leaves)
        return result

    def _key(self, leaves: list[Any], layout: str) -> Hashable | None:
        # A tensor made in inference mode cannot be written outside it.
        parts: list[Hashable] = [layout, torch.is_inference_mode_enabled()]
        for leaf in leaves:
            if isinstance(leaf, torch.Tensor) and leaf.device == self._device:
                parts.append((leaf.shape, leaf.dtype))
            elif isinstance(leaf, _CONSTANTS):
                parts.append(repr(leaf))  # 1, 1.0 and True are equal, but not the same call
            else:
                warn_eager(f"an argument is a host value ({type(leaf).__name__})")
                return None
        return tuple(parts)

    def _capture(self, key: Hashable, run: Callable[[list[Any]], Any], leaves: list[Any]) -> None:
        if len(self._entries) >= self._max_entries:
            warn_eager(f"all {self._max_entries} entries are taken by other shapes")
            return
        try:
            inputs = _copies(leaves)
            graph = BreakableGraph(self._capturer, self._device, lambda: run(inputs))
        except RuntimeError as error:  # the call has just run eagerly, so the capture is the cause
            self._entries[key] = None
            warn_eager(f"the capture failed: {str(error).partition(chr(10))[0]}")
        else:
            self._entries[key] = _Entry(inputs, graph)
            self.counts.captures += 1


def warn_eager(cause: str) -> None:
    warn_once(f"Breakable CUDA graphs were requested but run eagerly because {cause}.")


def _copies(leaves: list[Any]) -> list[Any]:
    return [
        leaf.clone(memory_format=torch.contiguous_format) if torch.is_tensor(leaf) else leaf
        for leaf in leaves
    ]
