"""A call into a native library: checked and bound once, then replayed."""

import ctypes
from typing import Any

import torch

from ...registry import UnsupportedError
from . import library
from .abi import DTYPES, STRUCTS
from .build import Recipe


class Struct:
    """A struct of the ABI, filled in. It keeps what it points to alive.

    A field `x_stride` is the stride between the rows of the tensor `x`, and need not be given, even
    if `x` is None.
    """

    def __init__(self, name: str, fields: dict[str, Any]) -> None:
        names = {field for field, _ in STRUCTS[name]._fields_}
        for field in names - fields.keys():
            if (owner := field.removesuffix("_stride")) in fields:
                fields[field] = 0 if fields[owner] is None else fields[owner].stride(0)
        if wrong := fields.keys() ^ names:
            raise TypeError(f"missing or unknown fields of {name}: {sorted(wrong)}")
        self._kept = fields
        self._arguments = STRUCTS[name](**{field: _lower(x) for field, x in fields.items()})
        self._pointer = ctypes.addressof(self._arguments)


class BoundCall(Struct):
    """An entry point with its struct. A subclass gives it one more word at each call."""

    def __init__(self, recipe: Recipe, symbol: str, struct: str, fields: dict[str, Any]) -> None:
        if (dll := library.installed(recipe).dll) is None:
            needs = f"{symbol} needs the {recipe.title} library"
            raise UnsupportedError(f"{needs}; `verikern info` says why it is missing")
        super().__init__(struct, fields)
        self._dll, self._symbol = dll, symbol
        self._function = getattr(dll, symbol)
        self._function.argtypes = (ctypes.c_void_p, ctypes.c_int64)


def _lower(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.data_ptr()
    if isinstance(value, Struct):
        return value._pointer
    return DTYPES[value] if isinstance(value, torch.dtype) else value
