"""The numbers that a quantized weight's codes stand for, before scaling."""

from dataclasses import dataclass
from functools import cached_property, reduce
from operator import or_

import torch
from torch import Tensor

#: Codes of 5 or 6 bits are packed this many at a time.
PACKED_TOGETHER = 32


@dataclass(frozen=True)
class Code:
    """Packed codes of 8 bits are bytes. Those of 4 bits are nibbles, the low one first.

    With 5 or 6 bits, 32 codes take 16 bytes of such nibbles, and then 4 or 8 bytes of their high
    bits. Those of byte 4j + i's two codes are in byte i of a word, above those for any lower j, so
    that a shift brings four codes' high bits beside their nibbles.
    """

    name: str
    bits: int
    lowest: int
    highest: int

    def nearest(self, y: Tensor) -> Tensor:
        """The closest value that has a code. Ties go to the even code."""
        raise NotImplementedError

    def encode(self, y: Tensor) -> Tensor:
        """The uint8 code of the nearest value."""
        raise NotImplementedError

    def value(self, code: int) -> float:
        raise NotImplementedError

    @cached_property
    def values(self) -> tuple[float, ...]:
        return tuple(map(self.value, range(1 << self.bits)))

    @property
    def unit(self) -> float | None:
        """What every value is a multiple of, if those multiples fit in a byte."""
        return 1

    def nbytes(self, count: int) -> int:
        if self.bits % 4:
            count += -count % PACKED_TOGETHER
        return -(-count * self.bits // 8)

    def decode(self, packed: Tensor) -> Tensor:
        """uint8 [..., bytes] to fp32 [..., codes]."""
        table = self._values_of_byte.to(packed.device)
        indices = self.unpack(packed) if self.bits % 4 else packed
        return torch.nn.functional.embedding(indices.int(), table).flatten(-2)

    def pack(self, codes: Tensor) -> Tensor:
        """One code in each byte to `bits` for each."""
        if self.bits == 8:
            return codes
        if short := -codes.shape[-1] % (PACKED_TOGETHER if self.bits % 4 else 2):
            codes = torch.nn.functional.pad(codes, (0, short))
        pairs = codes.contiguous().view(torch.int16)
        if not (extra := self.bits - 4):
            return _side_by_side(pairs, 4)
        nibbles = _side_by_side(pairs & 0x0F0F, 4).view(torch.int32).unflatten(-1, (-1, 4))
        high = _side_by_side(pairs >> 4 & 0x0303, extra).view(torch.int32)
        steps = high.unflatten(-1, (-1, extra, 4 // extra)).unbind(-1)
        words = reduce(or_, (step << 2 * extra * j for j, step in enumerate(steps)))
        return torch.cat([nibbles, words], -1).flatten(-2).view(torch.uint8)

    def unpack(self, packed: Tensor) -> Tensor:
        """The inverse of `pack`, with any padding."""
        if self.bits == 8:
            return packed
        if not (extra := self.bits - 4):
            return torch.stack([packed & 15, packed >> 4], -1).flatten(-2)
        nibbles, words = packed.unflatten(-1, (-1, 4 * self.bits)).split([16, 4 * extra], -1)
        shifts = torch.arange(0, 8, extra, dtype=torch.uint8, device=packed.device).view(-1, 1, 2)
        high: Tensor = words.unflatten(-1, (extra, 1, 4, 1)) >> shifts & (1 << extra) - 1
        return (INT4.unpack(nibbles) | high.flatten(-4) << 4).flatten(-2)

    @cached_property
    def _values_of_byte(self) -> Tensor:
        values = torch.tensor(self.values, dtype=torch.float32, device="cpu")
        return torch.cartesian_prod(values, values).flip(1) if self.bits == 4 else values[:, None]


def _side_by_side(pairs: Tensor, bits: int) -> Tensor:
    """The two bytes of each int16, which have only `bits` each, in one byte."""
    return (pairs | pairs >> 8 - bits).to(torch.uint8)


@dataclass(frozen=True)
class IntegerCode(Code):
    #: The code of zero. With 0, negative values are in two's complement.
    zero: int

    def nearest(self, y: Tensor) -> Tensor:
        return y.clamp(self.lowest, self.highest).round()

    def encode(self, y: Tensor) -> Tensor:
        return (self.nearest(y) + self.zero).to(torch.int8).view(torch.uint8)

    def value(self, code: int) -> float:
        return (code - self.zero - self.lowest) % (1 << self.bits) + self.lowest


@dataclass(frozen=True)
class TableCode(Code):
    table: tuple[int, ...]

    def value(self, code: int) -> float:
        return self.table[code]


@dataclass(frozen=True)
class FloatCode(Code):
    """A sign, an exponent and a mantissa, with subnormals and no infinity."""

    mantissa: int
    least_exponent: int

    @property
    def unit(self) -> float | None:
        least = 2.0 ** (self.least_exponent - self.mantissa)
        return least if self.highest / least < 128 else None

    def nearest(self, y: Tensor) -> Tensor:
        y = y.clamp(self.lowest, self.highest)
        step = power_of_two(self._exponent(y) - self.mantissa)
        return (y / step).round() * step

    def encode(self, y: Tensor) -> Tensor:
        y = self.nearest(y)
        exponent = self._exponent(y)
        steps = (y.abs() / power_of_two(exponent - self.mantissa)).int()
        magnitude = (exponent - self.least_exponent << self.mantissa) + steps
        return (magnitude | (y < 0).int() << self.bits - 1).to(torch.uint8)

    def value(self, code: int) -> float:
        negative, magnitude = divmod(code, 1 << self.bits - 1)
        binade = max(0, (magnitude >> self.mantissa) - 1)
        steps = magnitude - (binade << self.mantissa)
        size = steps * 2.0 ** (binade + self.least_exponent - self.mantissa)
        if not size and self.unit:
            return 0.0  # kernels multiply such codes as integers, which have one zero
        return float("nan") if size > self.highest else -size if negative else size

    def _exponent(self, y: Tensor) -> Tensor:
        return exponent_of(y).clamp(min=self.least_exponent)


def exponent_of(x: Tensor) -> Tensor:
    """floor(log2 |x|) of fp32, as int32; -127 for zero and subnormals."""
    return (x.view(torch.int32) >> 23 & 0xFF) - 127


def power_of_two(exponent: Tensor) -> Tensor:
    """Exact fp32, for int32 exponents from -126 to 127. -127 gives 0, and 128 infinity."""
    return (exponent + 127 << 23).view(torch.float32)


INT8 = IntegerCode("int8", 8, -128, 127, zero=0)
INT4 = IntegerCode("int4", 4, -8, 7, zero=8)
FP8 = FloatCode("fp8", 8, -448, 448, mantissa=3, least_exponent=-6)
MXFP4 = FloatCode("mxfp4", 4, -6, 6, mantissa=1, least_exponent=0)
#: Those that users can ask for by name.
CODES = {code.name: code for code in (INT8, FP8, MXFP4, INT4)}

INT5 = IntegerCode("int5", 5, -16, 15, zero=16)
INT6 = IntegerCode("int6", 6, -32, 31, zero=32)
UINT4 = IntegerCode("uint4", 4, 0, 15, zero=0)
UINT5 = IntegerCode("uint5", 5, 0, 31, zero=0)
#: GGUF's, whose values are closer together near zero.
IQ4 = TableCode(
    "iq4", 4, -127, 113, (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
)
ALL_CODES = CODES | {code.name: code for code in (INT5, INT6, UINT4, UINT5, IQ4)}
