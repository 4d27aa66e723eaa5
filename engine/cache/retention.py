"""The ways of keeping a sequence's past: which entries of its block table exist, and when.

Entry i of a table is about the tokens of block i, which are `size` in a row.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import ClassVar, Protocol

BLOCK_SIZE = 32
NO_BLOCK = -1
MOST_RESUMABLE = 4  # blocks in one step


class Retention(Protocol):
    #: Each group costs the scheduler a block table for every sequence.
    most_groups: ClassVar[int]

    def first_needed(self, position: int, size: int) -> int:
        """The first entry that the token at `position` reads. Those before it are let go."""

    def peak(self, length: int, chunk: int, size: int) -> int:
        """The most blocks that a sequence of `length` tokens holds, `chunk` tokens a step."""

    def written(self, tokens: range, size: int, resumable: Collection[int]) -> Iterable[int]:
        """The entries that a step writes. Others may want to go on from the `resumable` ones."""

    def takes_a_block(self, position: int, size: int) -> bool:
        """Whether a draft at `position` needs one, so that it can be kept or dropped."""

    def addresses(
        self, table: list[int], tokens: range, size: int, drafted: list[int]
    ) -> tuple[list[int], list[int]]:
        """What kernels are told: the blocks that the step reads, and a slot for each token.

        The last tokens may be drafts. Each has an entry in `drafted`: its block, or NO_BLOCK.
        """


@dataclass(frozen=True)
class Pages:
    """Something of every token that is within the window, or of all."""

    most_groups: ClassVar[int] = 8
    window: int | None = None

    def first_needed(self, position: int, size: int) -> int:
        return max(0, position + 1 - self.window) // size if self.window else 0

    def peak(self, length: int, chunk: int, size: int) -> int:
        whole = -(-length // size)
        return min(whole, -(-(self.window - 1 + chunk) // size) + 1) if self.window else whole

    def written(self, tokens: range, size: int, resumable: Collection[int]) -> Iterable[int]:
        return range(tokens[0] // size, tokens[-1] // size + 1)

    def takes_a_block(self, position: int, size: int) -> bool:
        return position % size == 0

    def addresses(
        self, table: list[int], tokens: range, size: int, drafted: list[int]
    ) -> tuple[list[int], list[int]]:
        if drafted:
            table = table + [block for block in drafted if block != NO_BLOCK]
        return table, [table[at // size] * size + at % size for at in tokens]


@dataclass(frozen=True)
class Snapshots:
    """One state that sums up all tokens so far. Entry i has it as of block i's last token yet.

    A full block's entry never changes again, so other sequences can go on from it. A step reads
    the entry before its first token, and writes only the last and the resumable ones.
    """

    #: A state can be larger than all layers' pages of a block, so each may need a group of its own.
    most_groups: ClassVar[int] = 64

    def first_needed(self, position: int, size: int) -> int:
        return max(0, position - 1) // size

    def peak(self, length: int, chunk: int, size: int) -> int:
        return min(-(-length // size), -(-chunk // size) + 1, 2 + MOST_RESUMABLE)

    def written(self, tokens: range, size: int, resumable: Collection[int]) -> Iterable[int]:
        first, last = tokens[0] // size, tokens[-1] // size
        return sorted({last, *(index for index in resumable if first <= index < last)})

    def takes_a_block(self, position: int, size: int) -> bool:
        return True  # a state cannot be taken back

    def addresses(
        self, table: list[int], tokens: range, size: int, drafted: list[int]
    ) -> tuple[list[int], list[int]]:
        """The one block to start from, and for each token the block to save to after it."""
        tokens = tokens[: len(tokens) - len(drafted)]
        saves = [NO_BLOCK] * len(tokens)
        for index in range(tokens[0] // size, len(table)):
            saves[min((index + 1) * size, tokens.stop) - 1 - tokens.start] = table[index]
        return [table[(tokens[0] - 1) // size] if tokens[0] else NO_BLOCK], saves + drafted
