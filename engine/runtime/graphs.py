"""Decode steps as CUDA graphs, one for each of a few batch sizes."""

import bisect
from collections.abc import Sequence

import torch

from ...accelerated.cuda.capture import Capturer, CudaCapturer, Replay
from ...registry import Selection, warn_once
from .inputs import Extent

_LARGEST = 256  # beyond this, launching the kernels takes far less time than running them
_CAPTURABLE = "triton", "cuda"
_OUTSIDE = "sample", "quantize"


def bucket_sizes(most: int) -> list[int]:
    most = min(most, _LARGEST)
    sizes = 1, 2, 4, *range(8, 64, 8), *range(64, most, 32)
    return [*(size for size in sizes if size < most), most]


def capturer_for(device: torch.device, selections: Sequence[Selection]) -> Capturer | None:
    """None where steps run eagerly. The reference waits for the device, and a plug-in may."""
    if device.type != "cuda":
        return None
    for kernel in (selection.require() for selection in selections):
        if kernel.backend not in _CAPTURABLE and kernel.op not in _OUTSIDE:
            warn_once(f"Decoding without CUDA graphs, as {kernel.op} runs on {kernel.name}.")
            return None
    return CudaCapturer(device)


class DecodeGraphs:
    def __init__(self) -> None:
        self.replays: dict[int, Replay] = {}
        self._sizes: list[int] = []
        self._owners: list[object] = []

    def add(self, size: int, replay: Replay, calls: object) -> None:
        """`calls` may own tensors that the graph has only the addresses of."""
        self.replays[size] = replay
        bisect.insort(self._sizes, size)
        self._owners.append(calls)

    def clear(self) -> None:
        """Frees the graphs. Steps then run eagerly."""
        for held in (self._sizes, self.replays, self._owners):
            held.clear()

    def size_for(self, extent: Extent) -> int | None:
        """The smallest graph that holds the batch, if each of its sequences has one token."""
        index = bisect.bisect_left(self._sizes, extent.seqs)
        fits = extent.tokens == extent.seqs and index < len(self._sizes)
        return self._sizes[index] if fits else None
