"""Which format each layer's KV cache has, and how the layers share one pool of blocks.

Layers with the same window form groups. A block holds one page of each layer of a group, so a
sequence has a block table for each group, and any block can serve any group.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral

import torch

from ...reference.formats.kv_formats import AUTO, KvFormat
from ...reference.formats.kv_layout import KvLayout
from ..models.common.config import ModelConfig
from .sequences import peak_blocks

BLOCK_SIZE = 32
_MOST_GROUPS_OF_A_WINDOW = 8  # each costs the scheduler a block table for every sequence
_SLIDES = {"sliding_window": True, "sliding_attention": True, "full_attention": False}

SkipLayers = Iterable[int | str] | int | str | None


@dataclass(frozen=True)
class Group:
    window: int | None
    layers: tuple[int, ...]


@dataclass(frozen=True)
class KvPlan:
    layouts: tuple[KvLayout, ...]
    groups: tuple[Group, ...]

    @property
    def block_bytes(self) -> int:
        return max(sum(self.layouts[i].page_bytes for i in group.layers) for group in self.groups)

    def blocks_for(self, length: int, chunk: int) -> int:
        """The most blocks that a sequence of `length` tokens holds, `chunk` tokens a step."""
        return sum(peak_blocks(length, group.window, chunk, BLOCK_SIZE) for group in self.groups)


def skipped_layers(config: ModelConfig, kv_format: KvFormat, skip: SkipLayers) -> list[int]:
    """The layers that keep the model's dtype."""
    count = len(config.layers)
    if skip is None:
        return [i for i in range(count) if min(i, count - 1 - i) < kv_format.fragile_layers]
    skipped: set[int] = set()
    # An array or a tensor may have no dimensions, and a tensor's elements are not integers.
    given = skip.tolist() if hasattr(skip, "tolist") else skip
    items: Iterable[object]
    items = [given] if isinstance(given, str) or not isinstance(given, Iterable) else given
    for item in items:
        index = int(item) if isinstance(item, str) and item.isdecimal() else item
        if isinstance(index, str) and index in _SLIDES:
            slides = (layer.window is not None for layer in config.layers)
            skipped.update(i for i, it_slides in enumerate(slides) if it_slides == _SLIDES[index])
        elif not isinstance(index, bool) and isinstance(index, Integral) and index in range(count):
            skipped.add(int(index))
        else:
            raise ValueError(
                f"kv_cache_dtype_skip_layers has {item!r}; choose from the layers 0 to "
                f"{count - 1}, sliding_window and full_attention"
            )
    return sorted(skipped)


def plan_kv(
    config: ModelConfig, dtype: torch.dtype, formats: Sequence[KvFormat], skipped: Sequence[int]
) -> KvPlan:
    layouts = tuple(
        KvLayout(BLOCK_SIZE, config.kv_heads, config.head_dim, dtype, AUTO if i in skipped else f)
        for i, f in enumerate(formats)
    )
    by_window: dict[int | None, list[int]] = {}
    for index, layer in enumerate(config.layers):
        by_window.setdefault(layer.window, []).append(index)
    # Groups of equal bytes waste nothing, so try each way of cutting one window's layers evenly.
    capacities = {
        _block_bytes(layouts, _deal(layouts, layers, parts))
        for layers in by_window.values()
        for parts in range(1, _MOST_GROUPS_OF_A_WINDOW + 1)
    }
    plans = (_plan_within(layouts, by_window, capacity) for capacity in capacities)
    return min(plans, key=lambda plan: (len(plan.groups) * plan.block_bytes, len(plan.groups)))


def _plan_within(
    layouts: tuple[KvLayout, ...], by_window: dict[int | None, list[int]], capacity: int
) -> KvPlan:
    groups = []
    for window, layers in by_window.items():
        for parts in range(1, _MOST_GROUPS_OF_A_WINDOW + 1):
            dealt = _deal(layouts, layers, parts)
            if _block_bytes(layouts, dealt) <= capacity:
                break
        groups += [Group(window, tuple(sorted(part))) for part in dealt if part]
    return KvPlan(layouts, tuple(groups))


def _deal(layouts: Sequence[KvLayout], layers: list[int], parts: int) -> list[list[int]]:
    """Largest first, each to the part that has the fewest bytes."""
    dealt: list[list[int]] = [[] for _ in range(parts)]
    loads = [0] * parts
    for size, layer in sorted(((layouts[i].page_bytes, i) for i in layers), reverse=True):
        lightest = loads.index(min(loads))
        dealt[lightest].append(layer)
        loads[lightest] += size
    return dealt


def _block_bytes(layouts: Sequence[KvLayout], parts: list[list[int]]) -> int:
    return max(sum(layouts[i].page_bytes for i in part) for part in parts)
