"""How keys and values lie in the pages of a cache."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class KvLayout:
    """One layer's pages: a uint8 tensor [blocks, page_bytes].

    A page holds `block_size` tokens. For each head in turn it has the keys, transposed as
    [head_dim, block_size], and then the values as [block_size, head_dim]. Slot s is token
    s % block_size of block s // block_size.
    """

    block_size: int
    kv_heads: int
    head_dim: int
    #: Of the keys and values that are written and read.
    dtype: torch.dtype

    @property
    def page_bytes(self) -> int:
        return 2 * self.block_size * self.kv_heads * self.head_dim * self.dtype.itemsize

    def write(self, pages: Tensor, key: Tensor, value: Tensor, slots: Tensor) -> None:
        """Stores key and value, [tokens, kv_heads, head_dim], exactly. Slot -1 is skipped."""
        used = slots >= 0
        where = slots[used] // self.block_size, slots[used] % self.block_size
        keys, values = self._by_token(pages)
        keys[where], values[where] = key[used], value[used]

    def read(self, pages: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
        """The keys and values in `slots`, each [tokens, kv_heads, head_dim]."""
        where = slots // self.block_size, slots % self.block_size
        keys, values = self._by_token(pages)
        return keys[where], values[where]

    def _by_token(self, pages: Tensor) -> tuple[Tensor, Tensor]:
        """Views of the keys and values as [blocks, block_size, kv_heads, head_dim]."""
        keys, values = pages.view(self.dtype).unflatten(1, (self.kv_heads, 2, -1)).unbind(2)
        return (
            keys.unflatten(2, (self.head_dim, self.block_size)).permute(0, 3, 1, 2),
            values.unflatten(2, (self.block_size, self.head_dim)).permute(0, 2, 1, 3),
        )
