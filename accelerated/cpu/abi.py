"""The ctypes mirror of csrc/abi.h, read from that file so that the two cannot drift apart."""

import ctypes
import re
from collections.abc import Iterator
from typing import Any

import torch

from .build import SOURCES

_HEADER = re.sub(r"//.*", "", (SOURCES / "abi.h").read_text(encoding="utf-8"))
_SCALARS = {"int64_t": ctypes.c_int64, "double": ctypes.c_double}


def _fields(body: str) -> Iterator[tuple[str, Any]]:
    for declaration in body.split(";")[:-1]:
        kind, name = declaration.strip().rsplit(" ", 1)
        yield name, ctypes.c_void_p if kind.endswith("*") else _SCALARS[kind]


def _structs() -> dict[str, Any]:
    structs: dict[str, Any] = {}
    for name, base, body in re.findall(r"struct (\w+)(?: : (\w+))? \{([^}]*)\}", _HEADER):
        fields = [*(structs[base]._fields_ if base else ()), *_fields(body)]
        structs[name] = type(name, (ctypes.Structure,), {"_fields_": fields})
    return structs


CONSTANTS = {name: int(n) for name, n in re.findall(r"constexpr int64_t (\w+) = (\d+);", _HEADER)}
STRUCTS = _structs()
DTYPES = {
    torch.bfloat16: CONSTANTS["kBf16"],
    torch.float16: CONSTANTS["kFp16"],
    torch.float32: CONSTANTS["kFp32"],
}
