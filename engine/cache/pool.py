"""The blocks of the KV cache: who holds them, and which unheld ones are worth keeping."""

from collections import OrderedDict
from collections.abc import Hashable


class BlockPool:
    """A block that nobody holds is free, or idle if it still has a key that could be asked for."""

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self.holders: dict[int, int] = {}
        self._freed: list[int] = []
        self._untouched = 0  # the first block never used; used last, so its memory stays unmapped
        self._idle: OrderedDict[int, None] = OrderedDict()  # the longest idle first
        self._block_of: dict[Hashable, int] = {}
        self._key_of: dict[int, Hashable] = {}

    @property
    def available(self) -> int:
        return self.num_blocks - len(self.holders)

    @property
    def free(self) -> int:
        return self.available - len(self._idle)

    def allocate(self) -> int:
        if self._freed:
            block = self._freed.pop()
        elif self._untouched < self.num_blocks:
            block, self._untouched = self._untouched, self._untouched + 1
        else:
            block, _ = self._idle.popitem(last=False)
            del self._block_of[self._key_of.pop(block)]
        self.holders[block] = 1
        return block

    def release(self, block: int) -> None:
        self.holders[block] -= 1
        if self.holders[block]:
            return
        del self.holders[block]
        if block in self._key_of:
            self._idle[block] = None
        else:
            self._freed.append(block)

    def publish(self, block: int, key: Hashable) -> None:
        """Offers a full block to others. If one with this key is already there, that one stays."""
        if self._block_of.setdefault(key, block) == block:
            self._key_of[block] = key

    def demote(self, key: Hashable) -> None:
        """If this block is idle, it is the next to be evicted."""
        if (block := self._block_of.get(key, -1)) in self._idle:
            self._idle.move_to_end(block, last=False)

    def __contains__(self, key: Hashable) -> bool:
        return key in self._block_of

    def share(self, key: Hashable) -> int:
        block = self._block_of[key]
        self._idle.pop(block, None)
        self.holders[block] = self.holders.get(block, 0) + 1
        return block
