"""An architecture's keys in a GGUF file, each checked as it is read. None may go unread."""

import math
from typing import Any

import torch

from ....registry import UnsupportedError
from ..settings import Settings, shown
from .header import Header
from .rows import read_rows_of

#: Far beyond any model. They bound the work that is done before tensors' shapes are compared.
MOST_LAYERS, MOST_HEADS, MOST_HEAD_DIM, MOST_EXPERTS = 512, 512, 2048, 2048
_MOST_FEATURES = 1 << 20


class Keys(Settings):
    """Keys are given without the architecture's name. One with no default must be there."""

    def __init__(self, header: Header, architecture: str) -> None:
        prefix, items = f"{architecture}.", header.metadata.items()
        own = {key.removeprefix(prefix): value for key, value in items if key.startswith(prefix)}
        super().__init__(own, architecture)
        self._entries = header.entries
        #: With those that predict further tokens, which come last and are not run.
        self.blocks = self.layers = self._checked(
            "block_count", self["block_count"], 1, MOST_LAYERS
        )
        self.layers -= self.count("nextn_predict_layers", most=self.blocks - 1)
        #: The tensors that `vector` has read.
        self.vectors: set[str] = set()

    def size(self, key: str, default: int | None = None, most: int = _MOST_FEATURES) -> int:
        """One for all the layers that have the thing. A list gives the others 0."""
        value = self[key] if default is None else self.get(key, default)
        sizes = set(self.by_layer(key, most=most)) - {0} if isinstance(value, list) else ()
        if len(sizes) > 1:
            raise UnsupportedError(f"a {self._prefix}{key} that varies by layer is not implemented")
        return self._checked(key, max(sizes) if sizes else value, 1, most)

    def count(self, key: str, most: int = _MOST_FEATURES) -> int:
        """It may be 0, as it is by default."""
        return self._checked(key, self.get(key, 0), 0, most)

    def by_layer(
        self, key: str, default: list[int] | None = None, most: int = _MOST_FEATURES
    ) -> list[int]:
        value = self[key] if default is None else self.get(key, default)
        values = value if isinstance(value, list) else [value] * self.layers
        if len(values) not in (self.layers, self.blocks):
            raise ValueError(f"{self._prefix}{key} must have a value for each of its layers")
        return [self._checked(key, one, 0, most) for one in values[: self.layers]]

    def number(self, key: str, default: float | None = None) -> float:
        value = self[key] if default is None else self.get(key, default)
        if not isinstance(value, int | float) or not 0 <= value < math.inf:
            raise ValueError(f"{self._prefix}{key} must not be {shown(value)}")
        return float(value)

    def has(self, tensor: str, layer: int | None = None) -> bool:
        """Whether the file has the tensor: in this layer, or in any, or outside the layers."""
        layers = range(self.layers) if layer is None else [layer]
        names = tensor, *(f"blk.{index}.{tensor}" for index in layers)
        return any(name in self._entries for name in names)

    def vector(self, tensor: str, length: int) -> list[float]:
        if (entry := self._entries.get(tensor)) is None or entry.shape != (length,):
            raise ValueError(f"it must have a tensor {tensor} of {length} numbers")
        self.vectors.add(tensor)
        values = read_rows_of(entry, length, range(1))
        if not isinstance(values, torch.Tensor):
            raise ValueError(f"tensor {tensor} cannot be {entry.type.name}")
        return values[0].tolist()

    def _checked(self, key: str, value: Any, least: int, most: int) -> int:
        if not isinstance(value, int) or not least <= value <= most:
            raise ValueError(
                f"{self._prefix}{key} must be from {least} to {most:,}, not {shown(value)}"
            )
        return int(value)
