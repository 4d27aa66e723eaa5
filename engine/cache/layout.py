"""How the states share one pool of blocks.

States that are retained alike form groups. A block holds one page of each state of a group, so a
sequence has a block table for each group, and any block can serve any group.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from .retention import BLOCK_SIZE, Retention
from .states import State

_TYPICAL_LENGTH = 8192
#: A prefix is reused in whole blocks, so they grow only if that saves this share of the memory.
_MOST_TOKENS_IN_A_BLOCK, _WORTH_GROWING = 256, 0.25


@dataclass(frozen=True)
class Group:
    retention: Retention
    #: Indices of its states.
    members: tuple[int, ...]


@dataclass(frozen=True)
class CacheLayout:
    states: tuple[State, ...]
    groups: tuple[Group, ...]
    #: In tokens.
    block_size: int

    @property
    def retentions(self) -> list[Retention]:
        return [group.retention for group in self.groups]

    @property
    def block_bytes(self) -> int:
        return _block_bytes(self.states, [group.members for group in self.groups])

    def blocks_for(self, length: int, chunk: int) -> int:
        """The most blocks that a sequence of `length` tokens holds, `chunk` tokens a step."""
        return sum(group.retention.peak(length, chunk, self.block_size) for group in self.groups)


def lay_out(states: Sequence[State]) -> CacheLayout:
    """A block that holds a large recurrent state would be mostly empty with few tokens' pages."""
    best = _in_blocks_of(BLOCK_SIZE, states)
    while (size := 2 * best.block_size) <= _MOST_TOKENS_IN_A_BLOCK:
        grown = _in_blocks_of(size, states)
        if _bytes_of_a_prompt(grown) > (1 - _WORTH_GROWING) * _bytes_of_a_prompt(best):
            break
        best = grown
    return best


def _in_blocks_of(size: int, given: Sequence[State]) -> CacheLayout:
    states = tuple(state.in_blocks_of(size) for state in given)
    kinds: dict[Retention, list[int]] = {}
    for index, state in enumerate(states):
        kinds.setdefault(state.retention, []).append(index)
    # Groups of equal bytes waste nothing, so try each way of cutting one kind's states evenly.
    capacities = {
        _block_bytes(states, _deal(states, members, parts))
        for retention, members in kinds.items()
        for parts in range(1, retention.most_groups + 1)
    }
    layouts = (CacheLayout(states, _within(states, kinds, most), size) for most in capacities)
    return min(layouts, key=lambda one: (_bytes_of_a_prompt(one), len(one.groups)))


def _bytes_of_a_prompt(layout: CacheLayout) -> int:
    return layout.blocks_for(_TYPICAL_LENGTH, _TYPICAL_LENGTH) * layout.block_bytes


def _within(
    states: tuple[State, ...], kinds: dict[Retention, list[int]], capacity: int
) -> tuple[Group, ...]:
    groups = []
    for retention, members in kinds.items():
        for parts in range(1, retention.most_groups + 1):
            dealt = _deal(states, members, parts)
            if _block_bytes(states, dealt) <= capacity:
                break
        groups += [Group(retention, tuple(sorted(part))) for part in dealt if part]
    return tuple(groups)


def _deal(states: Sequence[State], members: list[int], parts: int) -> list[list[int]]:
    """Largest first, each to the part that has the fewest bytes."""
    dealt: list[list[int]] = [[] for _ in range(parts)]
    loads = [0] * parts
    for size, member in sorted(((states[i].page_bytes, i) for i in members), reverse=True):
        lightest = loads.index(min(loads))
        dealt[lightest].append(member)
        loads[lightest] += size
    return dealt


def _block_bytes(states: Sequence[State], parts: Sequence[Sequence[int]]) -> int:
    return max(sum(states[i].page_bytes for i in part) for part in parts)
