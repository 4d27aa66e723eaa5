"""Two blocks that both read the stream, and whose outputs are summed before a norm."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Self, TypeVar

import torch

from ...ops.op import Bound
from ...reference.ops.add import AddSpec
from .block import Block, Own, Scratch, Step, bind_stream_norm
from .parts import Part, Weightless
from .split import Split

T = TypeVar("T")
_FIRST, _SECOND = "first.", "second."


@dataclass(frozen=True, kw_only=True)
class SideBySide(Block):
    """The first takes this block's input, and the second has a norm. Neither has a state."""

    first: Block
    second: Block

    def parts(self, dtype: torch.dtype) -> dict[str, Part]:
        both = _apart(self.first.all_parts(dtype), self.second.all_parts(dtype))
        return both | {"sum": Weightless(AddSpec(self.hidden, dtype))}

    def scratch(self, dtype: torch.dtype) -> dict[str, Scratch]:
        both = _apart(self.first.scratch(dtype), self.second.scratch(dtype))
        return both | {"aside": Scratch((self.hidden,), dtype)}

    def shard(self, split: Split) -> Self:
        return replace(self, first=self.first.shard(split), second=self.second.shard(split))

    def bind(self, own: Own, s: Step) -> Iterator[Bound]:
        first, second = (_of(own, prefix) for prefix in (_FIRST, _SECOND))
        yield from self.first.bind_whole(first, s._replace(output=own.aside))
        yield bind_stream_norm(second.norm, s, s.normed)
        yield from self.second.bind_whole(second, s)
        yield own.sum.bind(own.aside, s.output)


def _apart(first: Mapping[str, T], second: Mapping[str, T]) -> dict[str, T]:
    both = (_FIRST, first), (_SECOND, second)
    return {prefix + name: one for prefix, named in both for name, one in named.items()}


def _of(own: Own, prefix: str) -> Own:
    return Own(**{n.removeprefix(prefix): v for n, v in vars(own).items() if n.startswith(prefix)})
