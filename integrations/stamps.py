"""Tells whether a tensor may have been written to, without reading it.

A tensor's version misses writes through `.data`. Its storage does not: marked copy-on-write, it
loses the mark when anything asks for a pointer that can write. Nothing is copied then, as the
storage has no other holder.
"""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

_torch: Any = torch
#: For each storage, a token that is replaced whenever its mark is found to be gone.
_tokens: WeakKeyDictionary[torch.UntypedStorage, object] = WeakKeyDictionary()


def stamp(tensor: Tensor) -> object:
    """While it stays equal, so do the tensor's values. None if writes would not be seen."""
    storage = tensor.untyped_storage()
    # One that maps a file, or that a NumPy array points into, is not resizable.
    if not storage.resizable() or is_between_processes(tensor):
        return None
    if storage not in _tokens or not _torch._C._is_cow_tensor(tensor):
        _tokens[storage] = object()
        _torch._lazy_clone(tensor.detach())
    return _tokens[storage], tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()


def is_between_processes(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.is_shared()
