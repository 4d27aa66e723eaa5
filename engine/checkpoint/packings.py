"""The ways that checkpoints store a quantized matrix of n rows and k columns.

Reading one moves its codes, and never requantizes. In every int32, the first code is the lowest.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ...ops.quantized import quantized_weight, weight_format
from ...reference.formats.weight_codes import FP8, INT4, INT8, Code
from ...reference.formats.weight_formats import QuantizedWeight, WeightFormat
from .files import TensorFiles, slices

_SCALES = "BF16", "F16", "F32"
_WORDS = ("I32",)
_NIBBLES_IN_A_WORD = 8

#: Reads a slice of the tensor that holds a matrix's codes.
Read = Callable[..., Tensor]


class Part(NamedTuple):
    """One of the tensors that hold a weight."""

    name: str
    shape: tuple[int, ...]
    dtypes: tuple[str, ...]
    #: Whether the files may leave out a matrix's dimensions of size 1, as for a scalar.
    loose: bool = False

    def fits(self, shape: tuple[int, ...]) -> bool:
        if not self.loose or len(self.shape) > 2:
            return shape == self.shape
        return [n for n in shape if n != 1] == [n for n in self.shape if n != 1]


@dataclass(frozen=True)
class Packing:
    """A code in each byte, [n, k], and a scale for each block of `rows` x `columns`."""

    code: Code
    #: For either, 0 is all of them.
    rows: int
    columns: int
    #: None until the files say; it is most likely the model's dtype.
    scale_dtype: torch.dtype | None = None
    zero_points: bool = False
    scale_suffix: str = "_scale"
    #: Whether a tensor says which group each column is in, as with act-order.
    reordered: bool = False

    def format(self, k: int) -> WeightFormat:
        dtype = self.scale_dtype or torch.bfloat16
        format = weight_format(self.code, self.columns, k, dtype, self.zero_points)
        return replace(format, reordered=self.reordered and format.groups(k) > 1)

    def parts(self, name: str, shape: tuple[int, ...]) -> dict[str, Part]:
        """Its "codes", "scales", any "zeros" and "groups". Stacked experts lead their shapes."""
        *lead, n, k = shape
        parts = self._parts(name, n, k)
        if self.reordered and k > self.columns:
            parts["groups"] = Part(self._groups_name(name), (k,), ("I32", "I64"))
        return {role: part._replace(shape=(*lead, *part.shape)) for role, part in parts.items()}

    def check_extras(self, files: TensorFiles, name: str, shape: tuple[int, ...]) -> list[str]:
        """The tensors beside its parts that say nothing new. Any that does is refused."""
        k, indices = shape[-1], (f"{name}_g_idx", f"{name.removesuffix('weight')}g_idx")
        extras = [index for index in indices if index in files.entries]
        for index in () if self.reordered else extras:
            groups = files.read(index).long()
            plain = torch.arange(k, device="cpu") // (self.columns or k)
            if not torch.equal(groups, plain) and not (groups == -1).all():  # -1 is unset
                raise ValueError(
                    f"tensor {index} is not in plain order, but config.json has no act-order"
                )
        if (sizes := f"{name}_shape") in files.entries:
            if (said := files.read(sizes).flatten()[:4].tolist()) != list(shape):
                raise ValueError(f"tensor {sizes} is {said}, but config.json calls for {[*shape]}")
            extras.append(sizes)
        return extras

    def slabs(
        self, files: TensorFiles, name: str, shape: tuple[int, ...], *expert: int
    ) -> Iterator[tuple[int, QuantizedWeight]]:
        """(first row, rows) of the matrix, or of that of one of the stacked experts."""
        n, k = shape[-2:]
        parts = self.parts(name, shape)
        read = {role: partial(files.read, part.name, *expert) for role, part in parts.items()}
        format = self.format(k)
        scales = self._scales(read["scales"](), n, k).to(format.scale_dtype)
        zeros = self._zeros(read["zeros"]())[:n] if "zeros" in read else None
        middle = 1 << (self.code.bits - 1)
        if zeros is not None and not self.zero_points and (zeros != middle).any():
            raise ValueError(
                f"config.json says that the weights are symmetric, but {parts['zeros'].name} has "
                f"zero points other than {middle}"
            )
        if zeros is not None and self.code == INT8:
            zeros = (zeros ^ middle).view(torch.int8)
        order = self._order(read["groups"](), parts["groups"]) if format.reordered else None
        for rows in slices(n, k, _NIBBLES_IN_A_WORD):
            try:
                codes = self._codes(read["codes"], rows)
                if order is not None:
                    codes = self.code.pack(self.code.unpack(codes)[:, order])
                weight = quantized_weight(
                    self.code.name,
                    codes[: rows.stop - rows.start, : format.code_bytes(k)],
                    scales[rows],
                    zeros[rows] if zeros is not None and self.zero_points else None,
                    block_shape=(1, self.columns) if self.columns else None,
                    in_features=k,
                )
            except ValueError as error:
                raise ValueError(f"tensor {parts['codes'].name}: {error}") from None
            if order is not None:
                weight = replace(weight, format=format, order=order[None].int())
            yield rows.start, weight

    def _order(self, groups: Tensor, part: Part) -> Tensor:
        """The columns, sorted so that each group is a run of them."""
        ordered, order = groups.long().sort(stable=True)
        if not torch.equal(ordered, torch.arange(len(order), device="cpu") // self.columns):
            raise ValueError(
                f"tensor {part.name} does not put {self.columns} columns in each group"
            )
        return order

    def _groups_name(self, name: str) -> str:
        return f"{name}_g_idx"

    def _grid(self, n: int, k: int) -> tuple[int, int]:
        return -(-n // (self.rows or n)), -(-k // (self.columns or k))

    def _parts(self, name: str, n: int, k: int) -> dict[str, Part]:
        return {
            "codes": Part(name, (n, k), ("F8_E4M3" if self.code == FP8 else "I8",)),
            "scales": Part(name + self.scale_suffix, self._grid(n, k), _SCALES, loose=True),
        }

    def _codes(self, read: Read, rows: slice) -> Tensor:
        """Those rows, as `quantized_weight` takes them. There may be padding after them."""
        return read(rows)

    def _scales(self, stored: Tensor, n: int, k: int) -> Tensor:
        """[n, groups]."""
        return stored.reshape(self._grid(n, k)).repeat_interleave(self.rows or n, dim=0)[:n]

    def _zeros(self, stored: Tensor) -> Tensor:
        """[n and any padding, groups]."""
        raise NotImplementedError


class Dividing(Packing):
    """GPTQModel's FP8: a weight is its code divided by its scale."""

    def format(self, k: int) -> WeightFormat:
        return weight_format(self.code, self.columns, k, torch.float32)

    def _scales(self, stored: Tensor, n: int, k: int) -> Tensor:
        return super()._scales(stored.float().reciprocal(), n, k)


class Int4InBytes(Packing):
    """compressed-tensors' where activations are quantized too: a signed code in each byte."""

    def _codes(self, read: Read, rows: slice) -> Tensor:
        codes = read(rows).view(torch.uint8) + INT4.zero
        if (codes > 15).any():
            raise ValueError("codes has values outside -8 to 7")
        return INT4.pack(codes)


class Mxfp4(Packing):
    """gpt-oss's: each block's 32 codes in 16 bytes."""

    def _parts(self, name: str, n: int, k: int) -> dict[str, Part]:
        return {
            "codes": Part(f"{name}_blocks", (*self._grid(n, k), self.columns // 2), ("U8",)),
            "scales": Part(f"{name}_scales", self._grid(n, k), ("U8",)),
        }

    def _codes(self, read: Read, rows: slice) -> Tensor:
        return read(rows).flatten(1)


class _InWords(Packing):
    """Unsigned codes of 4 or 8 bits in int32 words."""

    def _words(self, codes: int) -> int:
        return -(-codes * self.code.bits // 32)

    def _rows_of_codes(self, words: Tensor) -> Tensor:
        packed = _bytes(words)
        return (packed ^ 0x80).view(torch.int8) if self.code == INT8 else packed

    def _unpacked(self, words: Tensor) -> Tensor:
        """A byte for each code."""
        return self.code.unpack(_bytes(words))


class PackedInts(_InWords):
    """compressed-tensors': words of codes run along a row, and of zero points down a column."""

    def _parts(self, name: str, n: int, k: int) -> dict[str, Part]:
        groups = self._grid(n, k)[1]
        zeros = Part(f"{name}_zero_point", (self._words(n), groups), _WORDS)
        return {
            **super()._parts(name, n, k),
            "codes": Part(f"{name}_packed", (n, self._words(k)), _WORDS),
            **({"zeros": zeros} if self.zero_points else {}),
        }

    def _codes(self, read: Read, rows: slice) -> Tensor:
        return self._rows_of_codes(read(rows))

    def _zeros(self, stored: Tensor) -> Tensor:
        return self._unpacked(stored.T).T


class GptqV2(_InWords):
    """Everything is transposed. Words of codes run along k, and those of zero points along n."""

    def _parts(self, name: str, n: int, k: int) -> dict[str, Part]:
        module, groups = name.removesuffix(".weight"), self._grid(n, k)[1]
        return {
            "codes": Part(f"{module}.qweight", (self._words(k), n), _WORDS),
            "scales": Part(f"{module}.scales", (groups, n), _SCALES),
            "zeros": Part(f"{module}.qzeros", (groups, self._words(n)), _WORDS),
        }

    def _groups_name(self, name: str) -> str:
        return f"{name.removesuffix('.weight')}.g_idx"

    def _codes(self, read: Read, rows: slice) -> Tensor:
        return self._rows_of_codes(read(slice(None), rows).T)

    def _scales(self, stored: Tensor, n: int, k: int) -> Tensor:
        return stored.T

    def _zeros(self, stored: Tensor) -> Tensor:
        return self._unpacked(stored).T


class GptqV1(GptqV2):
    """Takes one from each zero point a whole word at a time, so a 0 borrows from the next."""

    def _zeros(self, stored: Tensor) -> Tensor:
        return super()._zeros(stored + (0x01010101 if self.code == INT8 else 0x11111111))


class Awq(GptqV2):
    """GEMM's: all words run along n, and hold their even rows before their odd ones."""

    def _parts(self, name: str, n: int, k: int) -> dict[str, Part]:
        parts = super()._parts(name, n, k)
        return parts | {"codes": parts["codes"]._replace(shape=(k, self._words(n)))}

    def _codes(self, read: Read, rows: slice) -> Tensor:
        words = slice(self._words(rows.start), self._words(rows.stop))
        return INT4.pack(self._rows(read(slice(None), words)))

    def _zeros(self, stored: Tensor) -> Tensor:
        return self._rows(stored)

    def _rows(self, words: Tensor) -> Tensor:
        by_parity = (
            self._unpacked(words).T.contiguous().view(-1, 2, _NIBBLES_IN_A_WORD // 2, len(words))
        )
        return by_parity.transpose(1, 2).flatten(0, 2)


def _bytes(words: Tensor) -> Tensor:
    return words.contiguous().view(-1).view(torch.uint8).view(len(words), -1)
