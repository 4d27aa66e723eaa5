"""How keys and values lie in the pages of a cache."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .kv_codecs import Codec, Plain, reinterpret
from .kv_formats import AUTO, KvFormat

_PARAMETER_BYTES = 2


@dataclass(frozen=True)
class KvLayout:
    """One layer's pages: a uint8 tensor [blocks, page_bytes], whose rows may be strided.

    This is the one place that a layer's format, shape and bytes come from. A page holds
    `block_size` tokens; slot s is token s % block_size of block s // block_size. For each head in
    turn, a page has:

        key codes    [units, block_size]       transposed, so that one load spans tokens; a unit is
                                               `Codec.unit_bytes`
        value codes  [block_size, code_bytes]
        parameters   [count, block_size]       bf16: the key's, then the value's
    """

    block_size: int
    kv_heads: int
    head_dim: int
    #: Of the keys and values that are written, and of the queries.
    dtype: torch.dtype
    format: KvFormat = AUTO

    @property
    def key(self) -> Codec:
        return self.format.key or Plain(self.dtype)

    @property
    def value(self) -> Codec:
        return self.format.value or Plain(self.dtype)

    @property
    def value_dim(self) -> int:
        return self.head_dim

    @property
    def slot_bytes(self) -> int:
        """Of one token's one head."""
        return sum(self._field_bytes)

    @property
    def page_bytes(self) -> int:
        return self.block_size * self.kv_heads * self.slot_bytes

    def write(self, pages: Tensor, key: Tensor, value: Tensor, slots: Tensor) -> None:
        """Encodes key and value, [tokens, kv_heads, head_dim], into pages. Slot -1 is skipped."""
        used = slots >= 0
        key_codes, key_parameters = self.key.encode(key[used])
        value_codes, value_parameters = self.value.encode(value[used])
        parameters = reinterpret(torch.cat([key_parameters, value_parameters], -1), torch.uint8)
        where = slots[used] // self.block_size, slots[used] % self.block_size
        for field, data in zip(
            self.fields(pages), (key_codes, value_codes, parameters), strict=True
        ):
            field[where] = data.unflatten(-1, field.shape[-2:])

    def read(self, pages: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
        """The keys and values in `slots`, each [tokens, kv_heads, head_dim], and not rounded."""
        where = slots // self.block_size, slots % self.block_size
        key_codes, value_codes, parameter_bytes = (f[where] for f in self.fields(pages))
        parameters = reinterpret(parameter_bytes, torch.bfloat16).squeeze(-1)
        count = self.key.parameters
        return (
            self.key.decode(key_codes.flatten(-2), parameters[..., :count], self.head_dim),
            self.value.decode(value_codes.flatten(-2), parameters[..., count:], self.head_dim),
        )

    def fields(self, pages: Tensor) -> list[Tensor]:
        """Views of the key codes, value codes and parameters, by token.

        Each is uint8 [blocks, block_size, kv_heads, units, bytes of a unit].
        """
        size, field_bytes = self.block_size, self._field_bytes
        heads = pages.unflatten(1, (self.kv_heads, size * self.slot_bytes))
        parts = heads.split([size * n for n in field_bytes], dim=2)
        units = self.key.unit_bytes(self.head_dim), field_bytes[1], _PARAMETER_BYTES
        return [
            part.unflatten(2, (n // unit, size, unit)).permute(0, 3, 1, 2, 4)
            for part, n, unit in zip(parts, field_bytes, units, strict=True)
        ]

    @property
    def _field_bytes(self) -> tuple[int, int, int]:
        return (
            self.key.code_bytes(self.head_dim),
            self.value.code_bytes(self.head_dim),
            (self.key.parameters + self.value.parameters) * _PARAMETER_BYTES,
        )
