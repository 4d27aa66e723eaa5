"""A call into a native library: checked and bound once, then replayed."""

import ctypes
from typing import Any

import torch

from ...registry import UnsupportedError
from . import library
from .abi import DTYPES, STRUCTS
from .build import Recipe


class BoundCall:
    """An entry point with its arguments. It keeps the tensors that they point to alive.

    An entry point takes its struct and one more word, which a subclass gives at each call. A field
    `x_stride` is the stride between the rows of the tensor `x`, and need not be given, even
    if `x` is None.
    """

    def __init__(self, recipe: Recipe, symbol: str, struct: str, fields: dict[str, Any]) -> None:
        if (dll := library.installed(recipe).dll) is None:
            needs = f"{symbol} needs the {recipe.title} library"
            raise UnsupportedError(f"{needs}; `verikern info` says why it is missing")
        names = {name for name, _ in STRUCTS[struct]._fields_}
        for name in names - fields.keys():
            if (owner := name.removesuffix("_stride")) in fields:
                fields[name] = 0 if fields[owner] is None else fields[owner].stride(0)
        if wrong := fields.keys() ^ names:
            raise TypeError(f"missing or unknown fields of {struct}: {sorted(wrong)}")
        self._dll, self._symbol, self._kept = dll, symbol, fields
        self._arguments = STRUCTS[struct](**{name: _lower(x) for name, x in fields.items()})
        self._pointer = ctypes.addressof(self._arguments)
        self._function = getattr(dll, symbol)
        self._function.argtypes = (ctypes.c_void_p, ctypes.c_int64)


def _lower(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.data_ptr()
    return DTYPES[value] if isinstance(value, torch.dtype) else value
