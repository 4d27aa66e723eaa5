"""The tensors of one call, laid out so that a stray read or write shows."""

import ctypes
import math
import mmap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ...accelerated.cpu.memory import lazy_zeros
from ...reference.formats.weight_formats import Weight
from .budget import same_bits
from .real_sizes import FAR_ELEMENTS

#: As bytes of any float this is NaN, and of any signed integer -1.
POISON = 0xFF
GUARD_BYTES = 256
_INDICES = torch.int32, torch.int64
_NO_ACCESS = 0
_ROW_GAP = 3  # elements
_WIDEST_IN_RAW_BYTES = 4


class NoRoom(Exception):
    """This machine cannot hold the case, which is no fault of the kernel's."""


@dataclass(frozen=True)
class _Buffer:
    name: str
    #: The bytes that are watched: the tensor's, and its guards.
    storage: Tensor
    tensor: Tensor
    contents: Tensor | None
    written: bool


class Buffers:
    """Hands out tensors with poison before, after and between their rows.

    They hold only poison until `fill`, which comes after binding: a bound call must read its
    inputs when it runs. `rows=True` marks a tensor whose rows a kernel must take at any stride.
    With `first`, the contents are a tensor's rows from that one on. Neither the rows before it nor
    the gaps that `spread` leaves are touched, so on the CPU they take no memory.
    """

    def __init__(
        self,
        device: torch.device,
        strided: bool,
        guard_bytes: int = GUARD_BYTES,
        spread: bool = False,
    ) -> None:
        self._device, self._strided, self._guard_bytes = device, strided, guard_bytes
        self._spread = spread
        self._buffers: list[_Buffer] = []

    def input(self, name: str, contents: Tensor, *, rows: bool = False, first: int = 0) -> Tensor:
        return self._add(name, contents.shape, contents.dtype, rows, contents, first, written=False)

    def weight(self, name: str, contents: Tensor) -> Tensor:
        """An input that is filled at once, for a kernel's `load`."""
        return self.input(name, contents, rows=not self._spread).copy_(contents)

    def weights(self, name: str, contents: Weight) -> Weight:
        """As `weight`, for each part of one that may be quantized."""
        if isinstance(contents, Tensor):
            return self.weight(name, contents)
        return contents.map(lambda part: self.weight(name, part))

    def updated(self, name: str, contents: Tensor, *, rows: bool = False, first: int = 0) -> Tensor:
        """An input that is also an output."""
        return self._add(name, contents.shape, contents.dtype, rows, contents, first, written=True)

    def output(
        self, name: str, shape: Sequence[int], dtype: torch.dtype, *, rows: bool = False
    ) -> Tensor:
        return self._add(name, shape, dtype, rows, None, 0, written=True)

    def fill(self) -> None:
        for buffer in self._buffers:
            if buffer.contents is not None:
                buffer.tensor.copy_(buffer.contents)

    def poison(self) -> None:
        """Undoes `fill`, and whatever a call wrote."""
        for buffer in self._buffers:
            buffer.storage.fill_(POISON)

    def outputs(self) -> dict[str, Tensor]:
        return {b.name: b.tensor.to("cpu", copy=True) for b in self._buffers if b.written}

    def damage(self) -> Iterator[str]:
        """What the call changed that it should not have. This poisons the tensors again."""
        for buffer in self._buffers:
            kept = None if buffer.written else buffer.contents
            if kept is not None and not same_bits(buffer.tensor.cpu(), kept).all():
                yield f"the input {buffer.name} was changed"
            poison = buffer.storage.new_full((buffer.tensor.itemsize,), POISON)
            buffer.tensor.copy_(poison.view(buffer.tensor.dtype)[0])
            if buffer.storage.amin() != POISON:
                yield f"bytes outside {buffer.name} were written"

    def _add(
        self,
        name: str,
        shape: Sequence[int],
        dtype: torch.dtype,
        rows: bool,
        contents: Tensor | None,
        first: int,
        *,
        written: bool,
    ) -> Tensor:
        width = math.prod(shape[1:])
        # Raw bytes, such as pages, hold wider values and are never off the alignment of those.
        element = _WIDEST_IN_RAW_BYTES if dtype.itemsize == 1 else 1
        stride = width + (_ROW_GAP * element if rows and self._strided else 0)
        misaligned = self._strided and dtype.itemsize > 1
        spread = rows and self._spread and shape[0] > 1 and not first
        if spread:
            stride = -(-FAR_ELEMENTS // ((shape[0] - 1) * GUARD_BYTES)) * GUARD_BYTES
        start = self._guard_bytes // dtype.itemsize + misaligned
        count, row_bytes = first + shape[0], stride * dtype.itemsize
        end = start + max(0, (count - 1) * stride + width)
        nbytes, lazily = max(end, 1) * dtype.itemsize, spread or first > 0
        # Poison is the index -1, which often means padding, and so would hide a stray read.
        fenced = self._strided and dtype in _INDICES and self._device.type == "cpu"
        if fenced and self._guard_bytes and not (written or lazily):
            memory = _before_a_fence(nbytes)
        else:
            memory = self._reserve(nbytes := nbytes + self._guard_bytes, lazily)
        if spread:  # each row with its own guards
            around = nbytes - (count - 1) * row_bytes
            storage = memory.as_strided((count, around), (row_bytes, 1))
        else:
            storage = memory[first * row_bytes :]
        whole = memory.view(dtype)[start:].as_strided((count, width), (stride, 1))
        whole = whole.view(count, *shape[1:])
        self._buffers.append(_Buffer(name, storage.fill_(POISON), whole[first:], contents, written))
        return whole

    def _reserve(self, nbytes: int, lazily: bool) -> Tensor:
        try:
            if lazily and self._device.type == "cpu":
                return lazy_zeros(nbytes)
            return torch.empty(nbytes, dtype=torch.uint8, device=self._device)
        except (MemoryError, torch.OutOfMemoryError):
            raise NoRoom(f"there is no room for a tensor of {nbytes:,} bytes") from None


def _before_a_fence(nbytes: int) -> Tensor:
    """Reading past its end is a segmentation fault."""
    pages = -(-nbytes // mmap.PAGESIZE)
    memory = torch.frombuffer(mmap.mmap(-1, (pages + 1) * mmap.PAGESIZE), dtype=torch.uint8)
    fence = ctypes.c_void_p(memory.data_ptr() + pages * mmap.PAGESIZE)
    if ctypes.CDLL(None).mprotect(fence, ctypes.c_size_t(mmap.PAGESIZE), _NO_ACCESS):
        raise NoRoom("the system would not protect a page")
    return memory[: -mmap.PAGESIZE][-nbytes:]
