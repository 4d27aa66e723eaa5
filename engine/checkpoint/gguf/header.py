"""A GGUF file's metadata, and where its tensors lie. No count or length in it is trusted.

`gguf.GGUFReader` does trust them, and takes seconds over a vocabulary, so only its constants serve.
"""

import math
import mmap
import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType
from gguf import GGUFValueType as Kind

from ....registry import UnsupportedError
from ..settings import shown
from .locate import MAGIC, splits_of

#: The largest models have 16 MiB, 800,000 values, 100 keys and 2,000 tensors.
_MOST_BYTES, _MOST_VALUES, _MOST_KEYS, _MOST_TENSORS = 1 << 26, 1 << 22, 1 << 12, 1 << 15
_MOST_DIMENSIONS, _LONGEST_NAME = 4, 256
_CODES: dict[int, str] = {
    Kind.UINT8: "B",
    Kind.INT8: "b",
    Kind.UINT16: "H",
    Kind.INT16: "h",
    Kind.UINT32: "I",
    Kind.INT32: "i",
    Kind.UINT64: "Q",
    Kind.INT64: "q",
    Kind.FLOAT32: "f",
    Kind.FLOAT64: "d",
    Kind.BOOL: "?",
}
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class Entry:
    name: str
    #: As torch has it, which is the reverse of the file's.
    shape: tuple[int, ...]
    type: GGMLQuantizationType
    path: Path
    offset: int

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.bytes_for(self.size)

    def bytes_for(self, weights: int) -> int:
        block, nbytes = GGML_QUANT_SIZES[self.type]
        return weights // block * nbytes


@dataclass(frozen=True)
class Header:
    #: Each is a number, a bool, a string or a list of those.
    metadata: dict[str, Any]
    entries: dict[str, Entry]


def read_header(path: Path) -> Header:
    """Of the file, or of all the splits that it is one of."""
    paths = [path.with_name(name) for name in splits_of(path.name)]
    metadata: dict[str, Any] = {}
    entries: dict[str, Entry] = {}
    for number, one in enumerate(paths):
        own = _read_file(one)
        metadata = metadata or own.metadata
        place = own.metadata.get("split.no", 0), own.metadata.get("split.count") or 1
        if place != (number, len(paths)):
            raise ValueError(
                f"{one} says that it is split {shown(place[0])} (from 0) of {shown(place[1])}; "
                "splits must keep their names, which end like -00001-of-00003.gguf"
            )
        if twice := own.entries.keys() & entries.keys():
            raise ValueError(f"{one}: tensor {min(twice)} is in an earlier split too")
        entries |= own.entries
        if len(entries) > _MOST_TENSORS:
            raise UnsupportedError(f"{path}: more than {_MOST_TENSORS:,} tensors are not read")
    if (count := metadata.get("split.tensors.count", len(entries))) != len(entries):
        raise ValueError(
            f"the splits of {path} have {len(entries)} tensors, not {shown(count)}; "
            "they are of different models"
        )
    return Header(metadata, entries)


def _read_file(path: Path) -> Header:
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing, and the model needs each of its splits")
    with path.open("rb") as file:
        if (start := file.read(64))[:4] != MAGIC:
            is_pointer = start.startswith(b"version https://git-lfs")
            cause = "only Git LFS's pointer to one" if is_pointer else f"it starts {start[:16]!r}"
            raise ValueError(f"{path} is not a GGUF file ({cause})")
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            try:
                return _Parser(data, path).header()
            except UnsupportedError as error:
                raise UnsupportedError(f"{path}: {error}") from None
            except ValueError as error:
                raise ValueError(f"{path} is cut off or damaged: {error}; fetch it again") from None


class _Parser:
    def __init__(self, data: mmap.mmap, path: Path) -> None:
        self._data, self._path, self._at, self._values = data, path, len(MAGIC), 0
        self._end = min(len(data), _MOST_BYTES)
        self._what = "the header"

    def header(self) -> Header:
        if (version := self._number("I")) not in (2, 3):
            if version in (2 << 24, 3 << 24):
                raise UnsupportedError("big-endian GGUF files are not read")
            raise UnsupportedError(f"GGUF version {version} is not read, only 2 and 3")
        tensors, keys = self._count("tensors", _MOST_TENSORS), self._count("keys", _MOST_KEYS)
        metadata: dict[str, Any] = {}
        for _ in range(keys):
            key = self._name("key", metadata)
            metadata[key] = self._value()
        listed: dict[str, tuple[tuple[int, ...], GGMLQuantizationType, int]] = {}
        for _ in range(tensors):
            name = self._name("tensor", listed)
            listed[name] = self._tensor()
        alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
        if type(alignment) is not int or alignment <= 0 or alignment % 8:
            raise ValueError(f"general.alignment is {shown(alignment)}, not a multiple of 8")
        start = reached = self._at + -self._at % alignment
        entries = {
            name: Entry(name, shape, kind, self._path, start + offset)
            for name, (shape, kind, offset) in listed.items()
        }
        for entry in sorted(entries.values(), key=lambda entry: entry.offset):
            # Writers leave no gaps, so one would show a wrong offset, type or shape.
            if entry.offset != reached + -reached % alignment:
                raise ValueError(f"tensor {entry.name} does not start where the one before it ends")
            if (reached := entry.offset + entry.nbytes) > len(self._data):
                raise ValueError(
                    f"tensor {entry.name} ends at byte {reached:,}, of {len(self._data):,}"
                )
        return Header(metadata, entries)

    def _tensor(self) -> tuple[tuple[int, ...], GGMLQuantizationType, int]:
        if not 0 < (dimensions := self._number("I")) <= _MOST_DIMENSIONS:
            raise ValueError(f"{self._what} has {dimensions} dimensions")
        shape, number = tuple(self._numbers("Q", dimensions)[::-1]), self._number("I")
        if number not in GGML_QUANT_SIZES:
            raise UnsupportedError(f"{self._what} has the type {number}, which is not known")
        kind = GGMLQuantizationType(number)
        if 0 in shape or shape[-1] % GGML_QUANT_SIZES[kind][0]:
            raise ValueError(f"{self._what} is {kind.name}, and cannot have shape {list(shape)}")
        return shape, kind, self._number("Q")

    def _value(self) -> Any:
        is_list = (kind := self._number("I")) == Kind.ARRAY
        kind, count = (self._number("I"), self._number("Q")) if is_list else (kind, 1)
        self._values += count
        if self._values > _MOST_VALUES:
            raise ValueError(f"with {self._what} it has over {_MOST_VALUES:,} values")
        if kind not in _CODES and kind != Kind.STRING:
            raise ValueError(f"{self._what} has the unknown type {kind}")
        values = self._numbers(_CODES[kind], count) if kind in _CODES else self._strings(count)
        if is_list:
            return values
        # As it was written: 0.7, and not 0.699999988.
        return float(str(np.float32(values[0]))) if kind == Kind.FLOAT32 else values[0]

    def _name(self, what: str, earlier: dict[str, Any]) -> str:
        self._what = f"the name of {what} {len(earlier)}"
        (name,) = self._strings(1)
        if not re.fullmatch(rf"[ -~]{{1,{_LONGEST_NAME}}}", name):
            raise ValueError(f"{self._what} is {shown(name[:_LONGEST_NAME])}")
        if name in earlier:
            raise ValueError(f"it has the {what} {name} twice")
        self._what = f"{what} {name}"
        return name

    def _count(self, what: str, most: int) -> int:
        if (count := self._number("Q")) > most:
            raise ValueError(f"it claims {count:,} {what}, and the limit is {most:,}")
        return count

    def _number(self, code: str) -> int:
        return int(self._numbers(code, 1)[0])

    def _numbers(self, code: str, count: int) -> list[Any]:
        start, self._at = self._at, self._at + count * struct.calcsize(f"<{code}")
        self._check(self._at)
        return list(struct.unpack_from(f"<{count}{code}", self._data, start))

    def _strings(self, count: int) -> list[str]:
        data, at, end, length_at, strings = self._data, self._at, self._end, _LENGTH.unpack_from, []
        try:
            for _ in range(count):
                start = at + 8
                if start > end or (at := start + length_at(data, at)[0]) > end:
                    self._check(max(start, at))
                strings.append(data[start:at].decode())
        except UnicodeDecodeError:
            raise ValueError(f"{self._what} is not UTF-8 text") from None
        self._at = at
        return strings

    def _check(self, end: int) -> None:
        if end > len(self._data):
            raise ValueError(f"{self._what} ends at byte {end:,}, of {len(self._data):,}")
        if end > _MOST_BYTES:
            raise ValueError(f"with {self._what} its header is over {_MOST_BYTES >> 20} MiB")
