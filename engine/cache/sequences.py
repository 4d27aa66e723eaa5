"""Each sequence's hold on the pool: a cached prefix, room to grow, and what it no longer needs."""

import hashlib
import itertools
from array import array
from bisect import bisect_left
from collections.abc import Iterable

from .pool import BlockPool
from .retention import NO_BLOCK, Retention

#: Drafts evict cached prefixes only while they hold less than one in this many blocks.
_DRAFTS_SHARE = 32


class Sequence:
    """A run of tokens, of which the first `computed` are in the cache."""

    def __init__(self, tokens: Iterable[int], scope: bytes = b"") -> None:
        self.tokens = list(tokens)
        #: It shares cached blocks only with sequences of the same scope.
        self.scope = scope
        self.prompt_length = len(self.tokens)
        self.computed = 0
        #: For each group of layers. An entry that the group does not keep is NO_BLOCK.
        self.tables: list[list[int]] = []
        #: For each full block, a digest of all tokens up to its end.
        self.digests: list[bytes] = []
        #: How many blocks it was found to have in common with earlier sequences.
        self.common_blocks = 0
        #: Within a step: guesses at the next tokens, and for each group the block that each took.
        self.drafts: list[int] = []
        self.draft_blocks: list[list[int]] = []

    @property
    def reusable(self) -> int:
        """How many tokens may come from the prefix cache. The last is needed for its logits."""
        return len(self.tokens) - 1

    @property
    def needs_every_row(self) -> bool:
        """Whether a step must lead to the logits of each of its tokens, and not only the last's."""
        return True


class Cache:
    """A sequence's life here is `match_prefix`, `reserve` and `commit` for each step, `release`."""

    def __init__(
        self, num_blocks: int, block_size: int, groups: Iterable[Retention], prefix_caching: bool
    ) -> None:
        self.pool = BlockPool(num_blocks)
        self.block_size = block_size
        self.groups = list(groups)
        self._prefix_caching = prefix_caching
        self._draft_blocks = 0

    def match_prefix(self, seq: Sequence) -> None:
        """Gives a sequence its tables, with the longest prefix that the cache has for them all."""
        digests = self._digests(seq)[: seq.reusable // self.block_size]
        hit, runs = 0, [0] * len(self.groups)  # each group's run of cached blocks up to here
        for count, digest in enumerate(digests, 1):
            runs = [run + 1 if (g, digest) in self.pool else 0 for g, run in enumerate(runs)]
            if any(runs):
                seq.common_blocks = count
                firsts = self._firsts_needed(count * self.block_size)
                if all(run >= count - first for run, first in zip(runs, firsts, strict=True)):
                    hit = count
        seq.computed = hit * self.block_size
        seq.tables = [
            [NO_BLOCK] * first + [self.pool.share((group, d)) for d in digests[first:hit]]
            for group, first in enumerate(self._firsts_needed(seq.computed))
        ]

    def reserve(self, seq: Sequence, count: int) -> bool:
        """Makes room for `count` more tokens, or changes nothing and returns False."""
        size, tokens = self.block_size, range(seq.computed, seq.computed + count)
        held, length = len(seq.tables[0]), -(-tokens.stop // size)
        if length == held:
            return True
        resumable = self._resumable(seq, tokens.stop)
        new = [[i for i in g.written(tokens, size, resumable) if i >= held] for g in self.groups]
        if sum(map(len, new)) > self.pool.available:
            return False
        for table, entries in zip(seq.tables, new, strict=True):
            table += [NO_BLOCK] * (length - held)
            for index in entries:
                table[index] = self.pool.allocate()
        return True

    def commit(self, seq: Sequence, count: int) -> None:
        """Records that the `count` tokens that were reserved have been written."""
        before, size = seq.computed, self.block_size
        seq.computed += count
        if self._prefix_caching:
            for index in range(before // size, seq.computed // size):
                digest = self._digests(seq)[index]
                for group, table in enumerate(seq.tables):
                    if table[index] != NO_BLOCK:
                        self.pool.publish(table[index], (group, digest))
                    # Within the output, the next turn is likely to go on only from the latest.
                    if index > seq.prompt_length // size:
                        self.pool.demote((group, seq.digests[index - 1]))
        passed = map(range, self._firsts_needed(before), self._firsts_needed(seq.computed))
        for table, indices in zip(seq.tables, passed, strict=True):
            for index in indices:
                self._let_go(table[index])
                table[index] = NO_BLOCK

    def reserve_drafts(self, seq: Sequence, drafts: list[int]) -> None:
        """After room for its last token, makes room for as many drafts as spare blocks allow."""
        seq.draft_blocks = [[] for _ in self.groups]
        for position, token in enumerate(drafts, len(seq.tokens)):
            takes = [group.takes_a_block(position, self.block_size) for group in self.groups]
            evictable = self.pool.num_blocks // _DRAFTS_SHARE - self._draft_blocks
            if sum(takes) > max(self.pool.free, min(evictable, self.pool.available)):
                break
            self._draft_blocks += sum(takes)
            seq.drafts.append(token)
            for blocks, own in zip(seq.draft_blocks, takes, strict=True):
                blocks.append(self.pool.allocate() if own else NO_BLOCK)

    def keep_draft(self, seq: Sequence) -> None:
        """Commits the first draft, which has become the sequence's last token."""
        del seq.drafts[0]
        for table, blocks in zip(seq.tables, seq.draft_blocks, strict=True):
            block = blocks.pop(0)
            self._draft_blocks -= block != NO_BLOCK
            if seq.computed % self.block_size == 0:
                table.append(block)
            elif block != NO_BLOCK:
                self._let_go(table[-1])
                table[-1] = block
        self.commit(seq, 1)

    def drop_drafts(self, seq: Sequence) -> None:
        for block in itertools.chain(*seq.draft_blocks):
            self._draft_blocks -= block != NO_BLOCK
            self._let_go(block)
        seq.drafts, seq.draft_blocks = [], []

    def release(self, seq: Sequence) -> None:
        """Last blocks first, so that the shortest prefixes are the last to be evicted."""
        self.drop_drafts(seq)
        for blocks in reversed(list(zip(*seq.tables, strict=True))):
            for block in blocks:
                self._let_go(block)
        seq.tables, seq.computed = [], 0

    def needed(self, seq: Sequence, chunk: int) -> int:
        """The most blocks that a matched sequence will yet take, for the tokens that it has now."""
        length, size = len(seq.tokens), self.block_size
        chunk = min(chunk, length - seq.computed)
        whole, firsts = -(-length // size), self._firsts_needed(seq.computed)
        return sum(
            min(whole - first, group.peak(length, chunk, size)) - (len(table) - first)
            for table, group, first in zip(seq.tables, self.groups, firsts, strict=True)
        )

    def held(self, seq: Sequence) -> list[int]:
        return [block for table in seq.tables for block in table if block != NO_BLOCK]

    def awaited_from(self, seq: Sequence, other: Sequence) -> int:
        """How far `other` must get to have cached all that `seq` could reuse of it; 0 if it has."""
        size, own, its = self.block_size, seq.digests, other.digests
        first = max(seq.computed, other.computed) // size
        last = min(seq.reusable // size, len(own), len(its))
        shared = bisect_left(range(first, last), True, key=lambda index: own[index] != its[index])
        return (first + shared) * size if shared else 0

    def _resumable(self, seq: Sequence, end: int) -> set[int]:
        """The blocks that later sequences are likely to go on from, in a step that ends at `end`.

        They are the step's last full one; the prompt's last two, as a chat's next turn may rewrite
        the end of this one; and the one after which it parted from earlier sequences.
        """
        if not self._prefix_caching:
            return set()
        full = len(seq.tokens) // self.block_size
        return {end // self.block_size - 1, full - 1, full - 2, seq.common_blocks - 1}

    def _let_go(self, block: int) -> None:
        if block != NO_BLOCK:
            self.pool.release(block)

    def _firsts_needed(self, position: int) -> list[int]:
        return [group.first_needed(position, self.block_size) for group in self.groups]

    def _digests(self, seq: Sequence) -> list[bytes]:
        size, digests = self.block_size, seq.digests
        while self._prefix_caching and (start := len(digests) * size) + size <= len(seq.tokens):
            before = digests[-1] if digests else hashlib.sha256(seq.scope).digest()
            block = array("q", seq.tokens[start : start + size]).tobytes()
            digests.append(hashlib.sha256(before + block).digest())
        return digests
