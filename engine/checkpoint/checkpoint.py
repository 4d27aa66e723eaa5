"""What the engine asks of a checkpoint, whatever its files are: tensors by name."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any, Generic, Protocol, TypeVar

import torch

from ...reference.formats.weight_formats import Weight, WeightFormat
from .quantization import Quantization


class Stored(Protocol):
    """One tensor, under the name and the shape that transformers gives it unquantized."""

    @property
    def name(self) -> str: ...

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def format(self) -> WeightFormat | None: ...


S = TypeVar("S", bound=Stored)


class Tensors(Generic[S]):
    """`S` is its own record of where a tensor lies."""

    name: str
    file_format: str = "safetensors"
    #: None if its weights are plain.
    quantization: Quantization | None
    #: The one that its activations should have, if it says.
    dtype: torch.dtype | None
    #: If not, it says what its config leads one to expect, and has nothing to read.
    has_files: bool = True

    def has(self, name: str) -> bool:
        raise NotImplementedError

    def find(self, name: str, shape: tuple[int, ...], kind: str | None, transposed: bool) -> S:
        """`kind` is what quantization settings call its module. The tensor may be missing."""
        raise NotImplementedError

    def alike(self, tensors: Sequence[S]) -> Sequence[S]:
        """The same, in one format where that loses nothing."""
        return tensors

    def check(
        self, needed: Collection[S], spare: Collection[str], harmless: str, model_type: str
    ) -> None:
        """Refuses files that lack what is needed, or have a tensor that would be ignored.

        They may have those that are `spare`, and those that `harmless` matches.
        """
        raise NotImplementedError

    def slabs(self, tensor: S) -> Iterator[tuple[int, Weight]]:
        """(first row, rows) of a matrix."""
        raise NotImplementedError

    def read(self, tensor: S, expert: int | None = None) -> Weight:
        """All of it, or of one expert."""
        raise NotImplementedError

    def close(self) -> None:
        """Lets go of what was read. It can be read again."""

    def differ(self, one: str, other: str) -> bool:
        """Whether it has both matrices, and they are not plainly equal."""
        return self.has(one) and self.has(other)

    def kv_scale_names(self, module: str) -> list[str]:
        return []

    def kv_scales(self, module: str) -> tuple[float, float] | None:
        """The fp8 scales of an attention module's keys and values, if it has them."""
        return None


Checkpoint = Tensors[Any]
