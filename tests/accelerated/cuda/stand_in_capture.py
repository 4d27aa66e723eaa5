"""A `Capturer` for CPU tensors that goes wrong wherever a CUDA graph would.

It records torch's ops, and replays them on the same tensors with the same constants. As on a GPU:

- Captured work has had no effect until it is replayed.
- Python does not run at a replay, so whatever it decided is baked in.
- Reading a value on the host, or copying one from it, is refused during a capture.
- What a session's graphs allocated is overwritten when another session's graph is replayed.

It also records the launches of Triton's interpreter, each with its grid. Other work that does not
go through torch's dispatcher, such as a ctypes call, is not seen.
"""

import contextlib
import sys
from unittest import mock

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from verikern.accelerated.cuda.capture import Capturer

aten = torch.ops.aten
_ALLOCATIONS = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty}
_INDEXING = {aten.index, aten.index_put, aten.index_put_}
_READS = {torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.cpu}


class StandInCapturer(Capturer):
    def __init__(self):
        self.graphs = 0
        self.replays = 0
        self._calls = None  # of the open graph
        self._overwritten = []
        self._pool = self._resident = []

    @contextlib.contextmanager
    def session(self):
        self._pool = []
        try:
            with _HostTraffic(self), _Ops(self), _launches(self):
                yield
        finally:
            if self._calls is not None:
                self.end()

    def begin(self):
        assert self._calls is None, "a graph is already being captured"
        self._calls, self._overwritten, self._first = [], [], len(self._pool)

    def end(self):
        calls, pool, self._calls = self._calls, self._pool, None
        assert calls is not None, "no graph is being captured"
        # The ops ran, to give their results' shapes. This takes their effects back.
        for tensor, value in reversed(self._overwritten):
            tensor.copy_(value)
        _spoil(pool[self._first :])
        self.graphs += 1
        return lambda: self._replay(calls, pool)

    @torch.inference_mode()
    def _replay(self, calls, pool):
        assert self._calls is None, "a graph cannot be replayed during a capture"
        self.replays += 1
        if self._resident is not pool:
            _spoil(self._resident)
            self._resident = pool
        for op, args, kwargs, results in calls:
            new = _tensors(op(*args, **kwargs))
            for index, result in results:
                result.copy_(new[index])

    def _record(self, op, args, kwargs):
        if _synchronizes(op, args, kwargs):
            _refuse(op)
        written = _tensors(
            [
                args[index] if index < len(args) else kwargs.get(argument.name)
                for index, argument in enumerate(op._schema.arguments)
                if argument.alias_info and argument.alias_info.is_write
            ]
        )
        if torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        self._overwritten += [(tensor, tensor.clone()) for tensor in written]
        result = op(*args, **kwargs)
        given = {tensor.untyped_storage().data_ptr() for tensor in _tensors((args, kwargs))}
        fresh = [
            (index, tensor.detach())
            for index, tensor in enumerate(_tensors(result))
            if tensor.untyped_storage().data_ptr() not in given
        ]
        self._pool += [tensor for _, tensor in fresh]
        if written or (fresh and op.overloadpacket not in _ALLOCATIONS):
            self._calls.append((op, args, kwargs, fresh))
        return result


class _Ops(TorchDispatchMode):
    def __init__(self, capturer):
        super().__init__()
        self.capturer = capturer

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if self.capturer._calls is None:
            return op(*args, **kwargs or {})
        return self.capturer._record(op, args, kwargs or {})


class _HostTraffic(TorchFunctionMode):
    """On the CPU these copy nothing, so the dispatcher never hears of them."""

    def __init__(self, capturer):
        super().__init__()
        self.capturer = capturer

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        upload = (
            function in (torch.tensor, torch.as_tensor)
            and kwargs.get("device") is not None
            and not torch.is_tensor(args[0])
        )
        if self.capturer._calls is not None and (upload or function in _READS):
            _refuse(function.__name__)
        return function(*args, **kwargs)


def _launches(capturer):
    if not (interpreter := sys.modules.get("triton.runtime.interpreter")):
        return contextlib.nullcontext()
    launch = interpreter.GridExecutor.__call__

    def deferred(*args, **kwargs):
        if capturer._calls is None:
            return launch(*args, **kwargs)
        return capturer._calls.append((np.errstate(**np.geterr())(launch), args, kwargs, []))

    return mock.patch.object(interpreter.GridExecutor, "__call__", deferred)


def _synchronizes(op, args, kwargs):
    if op.overloadpacket in _INDEXING:
        return any(index.dtype == torch.bool for index in _tensors(args[1]))
    if op.overloadpacket is aten.repeat_interleave:
        return kwargs.get("output_size") is None
    return torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags


def _refuse(what):
    raise RuntimeError(f"{what} waits for the device, which is not permitted during a capture")


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if torch.is_tensor(leaf)]


@torch.inference_mode()
def _spoil(tensors):
    for tensor in tensors:
        tensor.fill_(torch.nan if tensor.is_floating_point() or tensor.is_complex() else 113)
