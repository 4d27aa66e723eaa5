"""One forward pass as several graphs, with eager calls between them."""

import contextvars
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ParamSpec, TypeVar

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from ...registry import UnsupportedError
from .capture import Capturer, Replay

MAX_SEGMENTS = 512

P = ParamSpec("P")
T = TypeVar("T")

_recorder: contextvars.ContextVar["_Recorder | None"] = contextvars.ContextVar(
    "recorder", default=None
)


def eager_on_graph(function: Callable[P, T]) -> Callable[P, T]:
    """Makes `function` a break: it is never captured, and is called again at every replay.

    It gets the same arguments each time, with new values in the tensors. It may change those in
    place, and returns None or tensors on the device, whose shapes never change.
    """

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if recorder := _recorder.get():
            return recorder.interrupt(function, args, kwargs)
        return function(*args, **kwargs)

    return call


class BreakableGraph:
    """Captures `run`, which the caller has already run once, and which returns tensors.

    Its breaks: attention, collectives, `torch.tensor` on a device and `eager_on_graph` functions.
    """

    def __init__(self, capturer: Capturer, device: torch.device, run: Callable[[], Any]) -> None:
        recorder = _Recorder(capturer, device)
        with capturer.session():
            token = _recorder.set(recorder)
            try:
                capturer.begin()
                with recorder:
                    result = run()
                recorder.end_segment()
            finally:
                _recorder.reset(token)
        _check_result("the forward pass", result, device)
        self._result = tree_map_only(torch.Tensor, capturer.borrow, result)
        self._steps = recorder.steps
        self.segments = recorder.segments

    def replay(self) -> Any:
        """The result is a copy, as the next replay of any graph may overwrite the original."""
        for step in self._steps:
            step()
        return tree_map_only(torch.Tensor, torch.clone, self._result)


@dataclass
class _Break:
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]
    #: Where the next graphs read each result from, by its index among the results.
    homes: dict[int, torch.Tensor] = field(default_factory=dict)

    def __call__(self) -> None:
        self.deliver(tree_leaves(self.function(*self.args, **self.kwargs)))

    def deliver(self, results: list[Any]) -> None:
        for index, home in self.homes.items():
            if results[index].shape != home.shape:
                raise RuntimeError(
                    f"{_name(self.function)} returned the shape {tuple(results[index].shape)}, "
                    f"but was captured with {tuple(home.shape)}"
                )
            home.copy_(results[index])


class _Recorder(TorchFunctionMode):
    def __init__(self, capturer: Capturer, device: torch.device) -> None:
        super().__init__()
        self._capturer, self._device = capturer, device
        self._undelivered: tuple[_Break, list[Any]] | None = None
        self.steps: list[Replay] = []
        self.segments = 0

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if _recorder.get() is self and _breaks(function, args, kwargs):
            return self.interrupt(function, args, kwargs)
        return function(*args, **kwargs)

    def interrupt(
        self, function: Callable[..., T], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> T:
        token = _recorder.set(None)  # a break within a break is only a call
        try:
            self.end_segment()
            if self.segments == MAX_SEGMENTS:
                raise UnsupportedError(f"it has more than {MAX_SEGMENTS} segments")
            result = function(*args, **kwargs)
            _check_result(_name(function), result, self._device)
            results, layout = tree_flatten(result)
            # Owning every layer's queries, keys and values would cost gigabytes an entry.
            borrowed = tree_map_only(torch.Tensor, self._capturer.borrow, (args, kwargs))
            step = _Break(function, *borrowed)
            self.steps.append(step)
            self._undelivered = step, results
            given = {_address(leaf) for leaf in tree_leaves((args, kwargs))}
            self._capturer.begin()
            # Allocated after `begin`, these come from the pool. A view of an argument needs none.
            step.homes = {
                index: torch.empty_like(leaf)
                for index, leaf in enumerate(results)
                if leaf is not None and _address(leaf) not in given
            }
            homed: T = tree_unflatten(
                [step.homes.get(*pair) for pair in enumerate(results)], layout
            )
            return homed
        finally:
            _recorder.reset(token)

    def end_segment(self) -> None:
        """Also runs the segment, so that the break after it sees real values."""
        replay = self._capturer.end()
        if self._undelivered:
            (step, results), self._undelivered = self._undelivered, None
            step.homes = tree_map_only(torch.Tensor, self._capturer.borrow, step.homes)
            step.deliver(results)
        replay()
        self.steps.append(replay)
        self.segments += 1


def _breaks(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    if function in (torch.tensor, torch.as_tensor):
        return kwargs.get("device") is not None and not (args and torch.is_tensor(args[0]))
    return (
        function is torch.nn.functional.scaled_dot_product_attention
        or getattr(function, "__module__", None) == "torch.distributed.distributed_c10d"
    )


def _check_result(source: str, result: Any, device: torch.device) -> None:
    for leaf in tree_leaves(result):
        if leaf is not None and not (isinstance(leaf, torch.Tensor) and leaf.device == device):
            raise UnsupportedError(
                f"{source} returns a host value ({type(leaf).__name__}), which would be baked in"
            )


def _address(leaf: object) -> int | None:
    return leaf.untyped_storage().data_ptr() if isinstance(leaf, torch.Tensor) else None


def _name(function: object) -> str:
    return getattr(function, "__name__", type(function).__name__)
