"""Capturing CUDA graphs. No other file makes graph calls, so the rest is tested on the CPU."""

import contextlib
import gc
import warnings
from collections.abc import Callable, Iterator
from typing import Protocol

import torch

Replay = Callable[[], None]


class Capturer(Protocol):
    """Turns device work into graphs. Captured work does not run until it is replayed.

    Its graphs share their scratch memory, so they are replayed one at a time, and what a graph
    allocated holds its value only until another one is replayed.
    """

    def session(self) -> contextlib.AbstractContextManager[None]:
        """Encloses every `begin` and `end`, and the eager work between two graphs."""

    def begin(self) -> None:
        """Starts a graph."""

    def end(self) -> Replay:
        """Ends the graph. Its replay runs on the stream that is current when it is called."""

    def borrow(self, tensor: torch.Tensor) -> torch.Tensor:
        """The same elements, for use between replays, without keeping later graphs from reusing
        their memory. A tensor that no graph allocated must be kept alive by its owner."""
        return tensor

    def record(self, run: Callable[[], object]) -> Replay:
        """Captures `run` as one graph. The caller has already run it once, in this thread."""
        with self.session():
            self.begin()
            run()
            return self.end()


class CudaCapturer(Capturer):
    def __init__(self, device: torch.device | str) -> None:
        self._device = torch.device(device)
        self._pool = torch.cuda.graph_pool_handle()
        # The allocator reuses a pool's blocks only on the stream that first took them.
        self._stream = torch.cuda.Stream(self._device)
        self._open: torch.cuda.CUDAGraph | None = None
        # A pool cannot be used again once its last graph has died.
        self._anchor: torch.cuda.CUDAGraph | None = None

    @contextlib.contextmanager
    def session(self) -> Iterator[None]:
        torch.cuda.synchronize(self._device)
        torch.cuda.empty_cache()  # nothing can be handed back to the driver during a capture
        with _no_collection(), torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            try:
                yield
            finally:
                if self._open is not None:
                    # The error that interrupted the capture is the one to report.
                    with contextlib.suppress(RuntimeError):
                        self.end()
        torch.cuda.synchronize(self._device)

    def begin(self) -> None:
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")
        self._open = graph
        self._anchor = self._anchor or graph

    def end(self) -> Replay:
        graph, self._open = self._open, None
        if graph is None:
            raise RuntimeError("no graph is being captured")
        with warnings.catch_warnings():
            # Two breaks may have nothing but views between them.
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")
            graph.capture_end()
        return graph.replay

    def borrow(self, tensor: torch.Tensor) -> torch.Tensor:
        # The pool keeps its memory for as long as the anchor lives.
        return unowned(tensor) if tensor.is_cuda else tensor


def unowned(tensor: torch.Tensor) -> torch.Tensor:
    """A view that does not keep its memory allocated."""
    owner = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        owner.data_ptr(), tensor.device, owner.nbytes()
    )
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """Collecting a dead graph in the middle of a capture would invalidate the capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
