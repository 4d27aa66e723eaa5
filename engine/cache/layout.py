"""How the states share one pool of blocks.

States that are retained alike form groups. A block holds one page of each state of a group, so a
sequence has a block table for each group, and any block can serve any group.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from .retention import BLOCK_SIZE, Retention
from .states import State

_TYPICAL_LENGTH = 8192


@dataclass(frozen=True)
class Group:
    retention: Retention
    #: Indices of its states.
    members: tuple[int, ...]


@dataclass(frozen=True)
class CacheLayout:
    states: tuple[State, ...]
    groups: tuple[Group, ...]

    @property
    def retentions(self) -> list[Retention]:
        return [group.retention for group in self.groups]

    @property
    def block_bytes(self) -> int:
        return _block_bytes(self.states, [group.members for group in self.groups])

    def blocks_for(self, length: int, chunk: int) -> int:
        """The most blocks that a sequence of `length` tokens holds, `chunk` tokens a step."""
        return sum(group.retention.peak(length, chunk, BLOCK_SIZE) for group in self.groups)


def lay_out(states: Sequence[State]) -> CacheLayout:
    kinds: dict[Retention, list[int]] = {}
    for index, state in enumerate(states):
        kinds.setdefault(state.retention, []).append(index)
    # Groups of equal bytes waste nothing, so try each way of cutting one kind's states evenly.
    capacities = {
        _block_bytes(states, _deal(states, members, parts))
        for retention, members in kinds.items()
        for parts in range(1, retention.most_groups + 1)
    }
    layouts = (_within(tuple(states), kinds, capacity) for capacity in capacities)
    return min(layouts, key=lambda one: (_bytes_of_a_prompt(one), len(one.groups)))


def _bytes_of_a_prompt(layout: CacheLayout) -> int:
    return layout.blocks_for(_TYPICAL_LENGTH, _TYPICAL_LENGTH) * layout.block_bytes


def _within(
    states: tuple[State, ...], kinds: dict[Retention, list[int]], capacity: int
) -> CacheLayout:
    groups = []
    for retention, members in kinds.items():
        for parts in range(1, retention.most_groups + 1):
            dealt = _deal(states, members, parts)
            if _block_bytes(states, dealt) <= capacity:
                break
        groups += [Group(retention, tuple(sorted(part))) for part in dealt if part]
    return CacheLayout(states, tuple(groups))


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
