"""The ctypes mirror of csrc/abi.h, read from that file so that the two cannot drift apart."""

import ctypes
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from .build import SOURCES

_SCALARS = {"int64_t": ctypes.c_int64, "double": ctypes.c_double}


def _fields(body: str) -> Iterator[tuple[str, Any]]:
    for declaration in body.split(";")[:-1]:
        kind, name = declaration.strip().rsplit(" ", 1)
        yield name, ctypes.c_void_p if kind.endswith("*") else _SCALARS[kind]


def read_header(path: Path) -> str:
    return re.sub(r"//.*", "", path.read_text(encoding="utf-8"))


def constants(header: str) -> dict[str, int]:
    return {name: int(n) for name, n in re.findall(r"constexpr int64_t (\w+) = (\d+);", header)}


def structs(header: str, included: Mapping[str, Any]) -> dict[str, Any]:
    found = dict(included)
    for name, base, body in re.findall(r"struct (\w+)(?: : (\w+))? \{([^}]*)\}", header):
        fields = [*(found[base]._fields_ if base else ()), *_fields(body)]
        found[name] = type(name, (ctypes.Structure,), {"_fields_": fields})
    return found


def filled(struct: Any, fields: Mapping[str, Any]) -> Any:
    """An instance of `struct`. The caller keeps alive the tensors that it points to."""
    if wrong := fields.keys() ^ {name for name, _ in struct._fields_}:
        raise TypeError(f"missing or unknown fields of {struct.__name__}: {sorted(wrong)}")
    return struct(**{name: _lower(value) for name, value in fields.items()})


def _lower(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.data_ptr()
    return DTYPES[value] if isinstance(value, torch.dtype) else value


_HEADER = read_header(SOURCES / "abi.h")
CONSTANTS = constants(_HEADER)
STRUCTS = structs(_HEADER, {})
DTYPES = {
    torch.bfloat16: CONSTANTS["kBf16"],
    torch.float16: CONSTANTS["kFp16"],
    torch.float32: CONSTANTS["kFp32"],
    torch.uint8: CONSTANTS["kE8M0"],
}
