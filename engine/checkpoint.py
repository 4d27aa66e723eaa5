"""The tensors in a model's safetensors files, read a slice at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..registry import UnsupportedError
from .source import Source

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64}
_SLAB_ELEMENTS = 1 << 24


@dataclass(frozen=True)
class Entry:
    path: Path
    shape: tuple[int, ...]
    dtype: str


class Checkpoint:
    """Opening one reads and checks every file's header, and no tensor."""

    def __init__(self, source: Source) -> None:
        self.name = source.name
        self.entries: dict[str, Entry] = {}
        for path in _files(source):
            with _open(path) as file:
                for name in file.keys():  # noqa: SIM118  It is not a dict.
                    if name in self.entries:
                        other = self.entries[name].path.name
                        raise ValueError(f"tensor {name} is in both {other} and {path.name}")
                    tensor = file.get_slice(name)
                    self.entries[name] = Entry(path, tuple(tensor.get_shape()), tensor.get_dtype())

    def dtype(self, name: str) -> torch.dtype:
        if (stored := self.entries[name].dtype) not in _DTYPES:
            raise UnsupportedError(f"tensor {name} is {stored}; only {', '.join(_DTYPES)} are read")
        return _DTYPES[stored]

    def read(self, name: str) -> Tensor:
        with _open(self.entries[name].path) as file:
            tensor: Tensor = file.get_tensor(name)
            return tensor

    def slabs(self, name: str) -> Iterator[tuple[int, Tensor]]:
        """(first index, slice) along the first dimension.

        The file is mapped afresh for each, since what was read stays resident while it is mapped.
        """
        entry = self.entries[name]
        step = max(1, _SLAB_ELEMENTS // torch.Size(entry.shape[1:]).numel())
        for first in range(0, entry.shape[0], step):
            with _open(entry.path) as file:
                yield first, file.get_slice(name)[first : min(first + step, entry.shape[0])]


def _files(source: Source) -> list[Path]:
    if single := source.find(_SINGLE):
        return [single]
    if not source.find(_INDEX):
        raise FileNotFoundError(
            f"{source.missing(_SINGLE)}; {_INDEX} with its shards would also do, "
            "but pickled .bin weights are never loaded"
        )
    weight_map = source.read_json(_INDEX).get("weight_map")
    if not isinstance(weight_map, dict):
        raise ValueError(f"{_INDEX} of {source.name} has no weight_map")
    return [source.require(name) for name in sorted(set(map(str, weight_map.values())))]


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except SafetensorError as error:
        raise ValueError(f"{path} is cut off or damaged ({error}); fetch it again") from None
