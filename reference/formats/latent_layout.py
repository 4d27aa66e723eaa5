"""How the latents of latent attention lie in the pages of a cache."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from .kv_codecs import Codec, Plain
from .kv_formats import AUTO, KV_FORMATS, KvFormat
from .kv_layout import KvLayout

#: The formats that have one code for each element and nothing else, the same for keys and values.
LATENT_FORMATS = tuple(
    name
    for name, one in KV_FORMATS.items()
    if one.key == one.value and not (one.key and one.key.parameters)
)


@dataclass(frozen=True)
class LatentLayout:
    """One layer's pages: a uint8 tensor [blocks, page_bytes], whose rows may be strided.

    A token has one key for all heads: `rank` elements that are also its value, and then `rope_dim`
    that RoPE has turned. A page is those keys' codes, [rank + rope_dim, block_size].
    """

    kv_heads: ClassVar[int] = 1
    block_size: int
    rank: int
    rope_dim: int
    #: Of the latents that are written, and of the queries.
    dtype: torch.dtype
    format: KvFormat = AUTO

    def __post_init__(self) -> None:
        if self.format.name not in LATENT_FORMATS:
            raise ValueError(f"latents cannot be kept in {self.format.name}")

    @property
    def head_dim(self) -> int:
        return self.rank + self.rope_dim

    @property
    def value_dim(self) -> int:
        return self.rank

    @property
    def key(self) -> Codec:
        return self.format.key or Plain(self.dtype)

    @property
    def value(self) -> Codec:
        return self.key

    @property
    def page_bytes(self) -> int:
        return self.block_size * self.key.code_bytes(self.head_dim)

    def write(self, pages: Tensor, latent: Tensor, slots: Tensor) -> None:
        """Encodes latent, [tokens, rank + rope_dim], into pages. Slot -1 is skipped."""
        used = slots >= 0
        where = slots[used] // self.block_size, slots[used] % self.block_size
        self.codes(pages)[where] = self.key.encode(latent[used, :, None])[0]

    def read(self, pages: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
        """The keys and values in `slots`, each [tokens, 1, its size], and not rounded."""
        codes = self.codes(pages)[slots // self.block_size, slots % self.block_size].flatten(1)
        key = self.key.decode(codes, codes[:, :0], self.head_dim)[:, None]
        return key, key[..., : self.rank]

    def codes(self, pages: Tensor) -> Tensor:
        """A view by token: uint8 [blocks, block_size, head_dim, bytes of a code]."""
        return torch.unflatten(pages, 1, (self.head_dim, self.block_size, -1)).transpose(1, 2)


Layout = KvLayout | LatentLayout
