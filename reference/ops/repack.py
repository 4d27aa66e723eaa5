"""Moves the codes of GGUF's blocks into the order that `Code.pack` gives."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from ..formats.weight_codes import INT4, INT5, INT6


class Field(NamedTuple):
    """Some bits of each of a block's codes. See `fields_of`."""

    first_byte: int
    bits: int
    run: int


class BlockLayout(NamedTuple):
    nbytes: int
    codes: int
    nibbles: Field
    high: Field = Field(0, 0, 0)


#: IQ4_NL's is Q4_0's.
BLOCK_LAYOUTS = {
    "Q4_0": BlockLayout(18, 32, Field(2, 4, 16)),
    "Q4_1": BlockLayout(20, 32, Field(4, 4, 16)),
    "MXFP4": BlockLayout(17, 32, Field(1, 4, 16)),
    "Q5_0": BlockLayout(22, 32, Field(6, 4, 16), Field(2, 1, 1)),
    "Q5_1": BlockLayout(24, 32, Field(8, 4, 16), Field(4, 1, 1)),
    "IQ4_XS": BlockLayout(136, 256, Field(8, 4, 16)),
    "Q4_K": BlockLayout(144, 256, Field(16, 4, 32)),
    "Q5_K": BlockLayout(176, 256, Field(48, 4, 32), Field(16, 1, 32)),
    "Q6_K": BlockLayout(210, 256, Field(0, 4, 64), Field(128, 2, 32)),
}


@dataclass(frozen=True)
class RepackSpec:
    op: ClassVar[str] = "repack"
    #: One of BLOCK_LAYOUTS.
    type: str

    @property
    def block_bytes(self) -> int:
        return BLOCK_LAYOUTS[self.type].nbytes

    @property
    def code_bytes(self) -> int:
        layout = BLOCK_LAYOUTS[self.type]
        return layout.codes * (4 + layout.high.bits) // 8


def repack(blocks: Tensor, layout: BlockLayout) -> Tensor:
    """blocks: uint8 [n, bytes]. Returns uint8 [n, the bytes of its codes]; n may be 0."""

    def of_each_code(field: Field) -> Tensor:
        own = blocks[:, field.first_byte : field.first_byte + layout.codes * field.bits // 8]
        return fields_of(own, field.bits, field.run)

    codes = of_each_code(layout.nibbles)
    if layout.high.bits:
        codes |= of_each_code(layout.high) << 4
    return (INT4, INT5, INT6)[layout.high.bits].pack(codes)


def fields_of(packed: Tensor, bits: int, run: int) -> Tensor:
    """One in each byte. A `run` of bytes has a run of fields in its lowest bits, and so on up."""
    runs, mask = packed.unflatten(1, (-1, run)), (1 << bits) - 1
    return torch.stack([runs >> low & mask for low in range(0, 8, bits)], 2).flatten(1)
