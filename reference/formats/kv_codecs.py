"""How one key or value vector becomes bytes, and back.

A vector is stored as codes, one for each element, and a few bf16 parameters. Parameters are bf16
and not fp16 so that no finite input overflows them. Codes narrower than a byte are packed
little-endian: element i starts at bit i * bits.
"""

from dataclasses import dataclass, field
from typing import ClassVar

import torch
from torch import Tensor

from .turboquant import centroids, rotation


@dataclass(frozen=True)
class Codec:
    #: How many bf16 parameters a vector has.
    parameters: ClassVar[int] = 0
    #: A layer's constant, which divides elements before they are coded. Only fp8 needs one.
    scale: float = field(default=1.0, kw_only=True)

    @property
    def name(self) -> str:
        """What kernels know this codec by."""
        raise NotImplementedError

    @property
    def bits(self) -> int:
        raise NotImplementedError

    def code_bytes(self, dim: int) -> int:
        return -(-dim * self.bits // 8)

    @property
    def integral(self) -> bool:
        """Whether kernels may multiply its codes as integers, by a side rounded to 16 bits."""
        return self.parameters > 0 and 16 % self.bits == 0

    def unit_bytes(self, dim: int) -> int:
        """How many of a key's bytes stay together in a page: an element's, or a lane's worth."""
        return 4 if self.integral and self.code_bytes(dim) % 4 == 0 else max(1, self.bits // 8)

    def encode(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """[..., dim] to uint8 codes [..., code_bytes] and bf16 parameters [..., parameters]."""
        raise NotImplementedError

    def decode(self, codes: Tensor, parameters: Tensor, dim: int) -> Tensor:
        """The vectors [..., dim] that the bytes stand for, in a dtype that holds them unrounded."""
        raise NotImplementedError


@dataclass(frozen=True)
class Plain(Codec):
    """The elements as they are."""

    dtype: torch.dtype

    @property
    def name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def bits(self) -> int:
        return 8 * self.dtype.itemsize

    def encode(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return reinterpret(x.to(self.dtype), torch.uint8), x[..., :0].bfloat16()

    def decode(self, codes: Tensor, parameters: Tensor, dim: int) -> Tensor:
        return reinterpret(codes, self.dtype)


@dataclass(frozen=True)
class Fp8(Plain):
    """x / scale in fp32, rounded to nearest. Large values and infinities saturate; NaN stays."""

    def encode(self, x: Tensor) -> tuple[Tensor, Tensor]:
        largest, x = torch.finfo(self.dtype).max, x.float()
        return super().encode((x / x.new_tensor(self.scale)).clamp(-largest, largest))

    def decode(self, codes: Tensor, parameters: Tensor, dim: int) -> Tensor:
        return super().decode(codes, parameters, dim).double() * self.scale


@dataclass(frozen=True)
class Uniform(Codec):
    """code * step + low, with the levels spread from the vector's least element to its greatest.

    Codes are rounded half up, in fp32, against the parameters as they are stored. A vector with a
    NaN or an infinity reads back as NaN.
    """

    parameters: ClassVar[int] = 2  # step, low
    width: int

    @property
    def name(self) -> str:
        return f"uniform{self.width}"

    @property
    def bits(self) -> int:
        return self.width

    def encode(self, x: Tensor) -> tuple[Tensor, Tensor]:
        x, top = x.float(), 2**self.bits - 1
        finite = x.isfinite().all(-1, keepdim=True)
        x = x.where(finite, 0)
        low = x.amin(-1, keepdim=True).bfloat16()
        # Halved, because the difference of two finite values can overflow.
        above = x / 2 - low.float() / 2
        step = (above.amax(-1, keepdim=True).clamp(min=0) / x.new_tensor(top / 2)).bfloat16()
        codes = (above / step.float() * 2 + 0.5).floor().clamp(0, top).where(step > 0, 0)
        return pack_bits(codes, self.bits), torch.cat([step.where(finite, torch.nan), low], dim=-1)

    def decode(self, codes: Tensor, parameters: Tensor, dim: int) -> Tensor:
        step, low = parameters.double().split(1, dim=-1)
        return torch.addcmul(low, unpack_bits(codes, self.bits, dim).double(), step)


@dataclass(frozen=True)
class Rotated(Codec):
    """TurboQuant: each rotated coordinate, over the vector's RMS, takes its nearest centroid.

    Ties go up. The one parameter multiplies the centroids, and gives them back the vector's norm.
    A vector with a NaN or an infinity reads back as NaN.
    """

    parameters: ClassVar[int] = 1
    width: int

    @property
    def name(self) -> str:
        return f"rotated{self.width}"

    @property
    def bits(self) -> int:
        return self.width

    def encode(self, x: Tensor) -> tuple[Tensor, Tensor]:
        x, levels = x.double(), centroids(self.bits).to(x.device, torch.float64)
        rms = _rms(x)
        unit = (x @ rotation(x.shape[-1]).to(x.device) / rms).nan_to_num(0)
        codes = torch.bucketize(unit.contiguous(), (levels[:-1] + levels[1:]) / 2, right=True)
        factor = (rms / _rms(levels[codes])).clamp(max=torch.finfo(torch.bfloat16).max)
        return pack_bits(codes, self.bits), factor.where(rms.isfinite(), torch.nan).bfloat16()

    def decode(self, codes: Tensor, parameters: Tensor, dim: int) -> Tensor:
        levels = centroids(self.bits).to(codes.device, torch.float64)
        rotated = levels[unpack_bits(codes, self.bits, dim)] * parameters.double()
        return rotated @ rotation(dim).to(codes.device).T


def pack_bits(codes: Tensor, bits: int) -> Tensor:
    stream = _bits_of(codes.to(torch.uint8), bits)
    return _from_bits(torch.nn.functional.pad(stream, (0, -stream.shape[-1] % 8)), 8).byte()


def unpack_bits(packed: Tensor, bits: int, count: int) -> Tensor:
    return _from_bits(_bits_of(packed, 8)[..., : count * bits], bits)


def reinterpret(x: Tensor, dtype: torch.dtype) -> Tensor:
    """A copy of x's bytes as another dtype, along the last dimension."""
    return torch.empty(x.shape, dtype=x.dtype, device=x.device).copy_(x).view(dtype)


def _bits_of(x: Tensor, width: int) -> Tensor:
    return (x[..., None] >> torch.arange(width, dtype=torch.uint8, device=x.device) & 1).flatten(-2)


def _from_bits(stream: Tensor, width: int) -> Tensor:
    shifts = torch.arange(width, dtype=torch.uint8, device=stream.device)
    return torch.sum(stream.unflatten(-1, (stream.shape[-1] // width, width)) << shifts, -1)


def _rms(x: Tensor) -> Tensor:
    return x.square().mean(-1, keepdim=True).sqrt()
