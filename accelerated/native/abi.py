"""The ctypes mirror of both libraries' csrc/abi.h, read from them so that it cannot drift."""

import ctypes
import re
from collections.abc import Iterator
from typing import Any

import torch

from .build import CPU, CUDA

_SCALARS = {"int64_t": ctypes.c_int64, "double": ctypes.c_double}


def _fields(body: str) -> Iterator[tuple[str, Any]]:
    for declaration in body.split(";")[:-1]:
        kind, name = declaration.strip().rsplit(" ", 1)
        yield name, ctypes.c_void_p if kind.endswith("*") else _SCALARS[kind]


def _structs(header: str) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, base, body in re.findall(r"struct (\w+)(?: : (\w+))? \{([^}]*)\}", header):
        fields = [*(found[base]._fields_ if base else ()), *_fields(body)]
        found[name] = type(name, (ctypes.Structure,), {"_fields_": fields})
    return found


_TEXT = "".join((recipe.csrc / "abi.h").read_text(encoding="utf-8") for recipe in (CPU, CUDA))
_CODE = re.sub(r"//.*", "", _TEXT)
CONSTANTS = {name: int(n) for name, n in re.findall(r"constexpr int64_t (\w+) = (\d+);", _CODE)}
STRUCTS = _structs(_CODE)
DTYPES = {
    torch.bfloat16: CONSTANTS["kBf16"],
    torch.float16: CONSTANTS["kFp16"],
    torch.float32: CONSTANTS["kFp32"],
    torch.uint8: CONSTANTS["kE8M0"],
}
