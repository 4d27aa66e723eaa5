"""The ways of keeping a sequence's past: which entries of its block table exist, and when.

Entry i of a table is about the tokens of block i, which are `size` in a row.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Protocol

BLOCK_SIZE = 32
NO_BLOCK = -1


class Retention(Protocol):
    def first_needed(self, position: int, size: int) -> int:
        """The first entry that the token at `position` reads. Those before it are let go."""

    def peak(self, length: int, chunk: int, size: int) -> int:
        """The most blocks that a sequence of `length` tokens holds, `chunk` tokens a step."""

    def written(self, tokens: range, size: int, resumable: Collection[int]) -> Iterable[int]:
        """The entries that a step writes. Others may want to go on from the `resumable` ones."""

    def addresses(self, table: list[int], tokens: range, size: int) -> tuple[list[int], list[int]]:
        """What kernels are told: the blocks that the step reads, and a slot for each token."""


@dataclass(frozen=True)
class Pages:
    """Something of every token that is within the window, or of all."""

    window: int | None = None

    def first_needed(self, position: int, size: int) -> int:
        return max(0, position + 1 - self.window) // size if self.window else 0

    def peak(self, length: int, chunk: int, size: int) -> int:
        whole = -(-length // size)
        return min(whole, -(-(self.window - 1 + chunk) // size) + 1) if self.window else whole

    def written(self, tokens: range, size: int, resumable: Collection[int]) -> Iterable[int]:
        return range(tokens[0] // size, tokens[-1] // size + 1)

    def addresses(self, table: list[int], tokens: range, size: int) -> tuple[list[int], list[int]]:
        return table, [table[at // size] * size + at % size for at in tokens]
