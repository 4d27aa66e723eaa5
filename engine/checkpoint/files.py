"""The tensors in a model's safetensors files, read a slice at a time."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ...registry import UnsupportedError
from .source import Source

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_ADAPTER = "adapter_config.json"
FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64}
_SLAB_ELEMENTS = 1 << 24
_MAPPED_BYTES = 1 << 26


@dataclass(frozen=True)
class Entry:
    path: Path
    shape: tuple[int, ...]
    dtype: str
    name_in_file: str


class TensorFiles:
    """Opening one reads and checks every file's header, and no tensor.

    A name that starts with a key of `renamed` is known as if it started with that key's value.
    """

    def __init__(self, source: Source, renamed: Mapping[str, str] | None = None) -> None:
        self.name = source.name
        self.entries: dict[str, Entry] = {}
        self._open_files: dict[Path, Any] = {}
        self._bytes_read = 0
        for path in _files(source):
            with _errors_named(path), safe_open(path, framework="pt") as file:
                for own in file.keys():  # noqa: SIM118  It is not a dict.
                    if (name := _renamed(own, renamed or {})) in self.entries:
                        other = self.entries[name].path.name
                        raise ValueError(f"tensor {name} is in both {other} and {path.name}")
                    tensor = file.get_slice(own)
                    shape, dtype = tuple(tensor.get_shape()), tensor.get_dtype()
                    self.entries[name] = Entry(path, shape, dtype, own)

    def read(self, name: str, *index: int | slice) -> Tensor:
        """What was read stays resident while its file is mapped, and mapping one parses a header
        that may list many thousand tensors. So files are mapped afresh now and then.
        """
        if self._bytes_read >= _MAPPED_BYTES:
            self.close()
        with _errors_named(path := self.entries[name].path):
            if path not in self._open_files:
                self._open_files[path] = safe_open(path, framework="pt")
            file, own = self._open_files[path], self.entries[name].name_in_file
            tensor: Tensor = file.get_slice(own)[index] if index else file.get_tensor(own)
        self._bytes_read += tensor.nbytes
        return tensor

    def close(self) -> None:
        self._open_files, self._bytes_read = {}, 0

    def slabs(self, name: str) -> Iterator[tuple[int, Tensor]]:
        """(first row, rows) of a matrix."""
        for rows in slices(*self.entries[name].shape):
            yield rows.start, self.read(name, rows)


def at_hand(source: Source) -> bool:
    """Whether the weights can be opened without a download."""
    if source.at_hand(_SINGLE):
        return True
    return source.at_hand(_INDEX) and all(map(source.at_hand, _shards(source)))


def refuse_adapter(source: Source) -> None:
    """transformers would apply it, so the weights alone are not the model that was meant."""
    if source.find(_ADAPTER):
        raise UnsupportedError(
            f"{source.name} has an adapter ({_ADAPTER}), and adapters are not implemented; merge "
            "it into the weights, or load a folder without it"
        )


def slices(rows: int, columns: int, multiple: int = 1) -> Iterator[slice]:
    """A matrix's rows in runs of a modest size, which start at multiples of `multiple`."""
    step = max(1, _SLAB_ELEMENTS // (columns * multiple)) * multiple
    return (slice(first, min(first + step, rows)) for first in range(0, rows, step))


def _renamed(name: str, starts: Mapping[str, str]) -> str:
    found = (new + name[len(old) :] for old, new in starts.items() if name.startswith(old))
    return next(found, name)


def _files(source: Source) -> list[Path]:
    if single := source.find(_SINGLE):
        return [single]
    if not source.find(_INDEX):
        raise FileNotFoundError(
            f"{source.missing(_SINGLE)}; {_INDEX} with its shards would also do, "
            "but pickled .bin weights are never loaded"
        )
    return list(map(source.require, _shards(source)))


def _shards(source: Source) -> list[str]:
    weight_map = source.read_json(_INDEX).get("weight_map")
    if not isinstance(weight_map, dict):
        raise ValueError(f"{_INDEX} of {source.name} has no weight_map")
    return sorted(set(map(str, weight_map.values())))


@contextmanager
def _errors_named(path: Path) -> Iterator[None]:
    try:
        yield
    except SafetensorError as error:
        raise ValueError(f"{path} is cut off or damaged ({error}); fetch it again") from None
