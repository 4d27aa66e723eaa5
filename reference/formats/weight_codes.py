"""The numbers that a quantized weight's codes stand for, before scaling."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor


@dataclass(frozen=True)
class Code:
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

    def decode(self, packed: Tensor) -> Tensor:
        """uint8 [..., bytes] to fp32 [..., codes]. A byte's low nibble comes first."""
        table = self._values_of_byte.to(packed.device)
        return torch.nn.functional.embedding(packed.int(), table).flatten(-2)

    def pack(self, codes: Tensor) -> Tensor:
        """One code in each byte to `bits` for each."""
        if self.bits == 8:
            return codes
        even = torch.nn.functional.pad(codes, (0, codes.shape[-1] % 2))
        return even[..., 0::2] | even[..., 1::2] << 4

    @cached_property
    def _values_of_byte(self) -> Tensor:
        shifts, count = range(0, 8, self.bits), 1 << self.bits
        values = [[self.value((byte >> shift) % count) for shift in shifts] for byte in range(256)]
        return torch.tensor(values, dtype=torch.float32, device="cpu")


@dataclass(frozen=True)
class IntegerCode(Code):
    #: The code of zero. With 0, codes are two's complement.
    zero: int

    def nearest(self, y: Tensor) -> Tensor:
        return y.clamp(self.lowest, self.highest).round()

    def encode(self, y: Tensor) -> Tensor:
        return (self.nearest(y) + self.zero).to(torch.int8).view(torch.uint8)

    def value(self, code: int) -> float:
        return (code - self.zero - self.lowest) % (1 << self.bits) + self.lowest


@dataclass(frozen=True)
class FloatCode(Code):
    """A sign, an exponent and a mantissa, with subnormals and no infinity."""

    mantissa: int
    least_exponent: int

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
CODES = {code.name: code for code in (INT8, FP8, MXFP4, INT4)}
