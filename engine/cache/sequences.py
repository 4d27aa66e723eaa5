"""Sequences' block tables: growth, prefix caching, and freeing what a window has passed."""

import hashlib
from array import array
from bisect import bisect_left
from collections.abc import Iterable

from .pool import BlockPool

NO_BLOCK = -1


class Sequence:
    """A run of tokens, of which the first `computed` are in the KV cache."""

    def __init__(self, tokens: Iterable[int], scope: bytes = b"") -> None:
        self.tokens = list(tokens)
        #: It shares cached blocks only with sequences of the same scope.
        self.scope = scope
        self.computed = 0
        #: For each group of layers. Entries behind the group's window are NO_BLOCK.
        self.tables: list[list[int]] = []
        #: For each full block, a digest of all tokens up to its end.
        self.digests: list[bytes] = []

    @property
    def reusable(self) -> int:
        """How many tokens may come from the prefix cache. The last is needed for its logits."""
        return len(self.tokens) - 1


def peak_blocks(length: int, window: int | None, chunk: int, block_size: int) -> int:
    """The most blocks that one group holds for a sequence, computed `chunk` tokens a step."""
    whole = -(-length // block_size)
    return whole if window is None else min(whole, -(-(window - 1 + chunk) // block_size) + 1)


class PageManager:
    def __init__(
        self, num_blocks: int, block_size: int, windows: Iterable[int | None], prefix_caching: bool
    ) -> None:
        self.pool = BlockPool(num_blocks)
        self.block_size = block_size
        self.windows = list(windows)
        self._prefix_caching = prefix_caching

    def start(self, seq: Sequence) -> None:
        """Gives a sequence its tables, with the longest prefix that the cache has for them all."""
        digests = self._digests(seq)[: seq.reusable // self.block_size]
        hit, runs = 0, [0] * len(self.windows)  # each group's run of cached blocks up to here
        for count, digest in enumerate(digests, 1):
            runs = [run + 1 if (g, digest) in self.pool else 0 for g, run in enumerate(runs)]
            firsts = self._firsts_seen(count * self.block_size)
            if all(run >= count - first for run, first in zip(runs, firsts, strict=True)):
                hit = count
        seq.computed = hit * self.block_size
        seq.tables = [
            [NO_BLOCK] * first + [self.pool.share((group, d)) for d in digests[first:hit]]
            for group, first in enumerate(self._firsts_seen(seq.computed))
        ]

    def needed(self, seq: Sequence, chunk: int) -> int:
        """The most blocks that a started sequence will yet take, for the tokens that it has now."""
        length, size = len(seq.tokens), self.block_size
        chunk = min(chunk, length - seq.computed)
        whole, firsts = -(-length // size), self._firsts_seen(seq.computed)
        return sum(
            min(whole - first, peak_blocks(length, window, chunk, size)) - (len(table) - first)
            for table, window, first in zip(seq.tables, self.windows, firsts, strict=True)
        )

    def held(self, seq: Sequence) -> list[int]:
        return [block for table in seq.tables for block in table if block != NO_BLOCK]

    def awaited_from(self, seq: Sequence, other: Sequence) -> int:
        """How far `other` must get to have cached all that `seq` could reuse of it; 0 if it has."""
        size = self.block_size
        first = max(seq.computed, other.computed) // size
        last = min(seq.reusable // size, len(seq.digests), len(other.digests))
        own, others = seq.digests, other.digests
        shared = bisect_left(
            range(first, last), True, key=lambda index: own[index] != others[index]
        )
        return (first + shared) * size if shared else 0

    def grow(self, seq: Sequence, count: int) -> bool:
        """Makes room for `count` more tokens, or changes nothing and returns False."""
        more = -(-(seq.computed + count) // self.block_size) - len(seq.tables[0])
        if more * len(seq.tables) > self.pool.available:
            return False
        for table in seq.tables:
            table.extend(self.pool.allocate() for _ in range(more))
        return True

    def advance(self, seq: Sequence, count: int) -> None:
        """Records that `count` more tokens have been written."""
        before, size = seq.computed, self.block_size
        seq.computed += count
        if self._prefix_caching:
            for index in range(before // size, seq.computed // size):
                digest = self._digests(seq)[index]
                for group, table in enumerate(seq.tables):
                    self.pool.publish(table[index], (group, digest))
        passed = map(range, self._firsts_seen(before), self._firsts_seen(seq.computed))
        for table, indices in zip(seq.tables, passed, strict=True):
            for index in indices:
                self.pool.release(table[index])
                table[index] = NO_BLOCK

    def release(self, seq: Sequence) -> None:
        """Last blocks first, so that the shortest prefixes are the last to be evicted."""
        for blocks in reversed(list(zip(*seq.tables, strict=True))):
            for block in blocks:
                if block != NO_BLOCK:
                    self.pool.release(block)
        seq.tables, seq.computed = [], 0

    def _firsts_seen(self, position: int) -> list[int]:
        """For each group, the first block that the token at `position` attends to."""
        return [max(0, position + 1 - w) // self.block_size if w else 0 for w in self.windows]

    def _digests(self, seq: Sequence) -> list[bytes]:
        size, digests = self.block_size, seq.digests
        root = b"" if digests else hashlib.sha256(seq.scope).digest()
        while self._prefix_caching and (start := len(digests) * size) + size <= len(seq.tokens):
            block = array("q", seq.tokens[start : start + size]).tobytes()
            digests.append(hashlib.sha256((digests[-1] if digests else root) + block).digest())
        return digests
