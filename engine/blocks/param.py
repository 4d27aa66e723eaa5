"""A block's tensor: its shape, where checkpoints keep it, and which part of it a rank holds."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Literal, NamedTuple

from ...reference.formats.weight_formats import WeightFormat

ROWS, COLUMNS = 0, 1

#: What `quantization=` makes of a parameter.
#: - "routed", for one of several experts: the format asked for.
#: - "usual": that too, but where it has 4 bits and the model has routed experts, int8.
#: - "sensitive": that too, but where it has 4 bits, int8.
#: - "int8": always that.
#: - "decoded": as "int8", and it is decoded if the checkpoint has it quantized.
#: - "exact": never quantized, and likewise decoded.
Precision = Literal["routed", "usual", "sensitive", "int8", "decoded", "exact"]


class Cut(NamedTuple):
    axis: int
    kept: range


class Origin(NamedTuple):
    """A tensor that a checkpoint may have, and where in it the parameter lies."""

    name: str
    shape: tuple[int, ...]
    #: What quantization settings call its module. None is never quantized.
    kind: Literal["Linear", "Embedding", "Head", "Experts"] | None = None
    #: Which of the matrices that it stacks.
    expert: int | None = None
    cut: Cut | None = None
    #: Whether, unless it is quantized, files swap the last two dimensions of `shape`.
    transposed: bool = False


@dataclass(frozen=True)
class Param:
    shape: tuple[int, ...]
    #: Each way in which checkpoints store it. The first names it.
    origins: tuple[Origin, ...]
    precision: Precision = "exact"
    #: The origin's rows, in the order that the block wants.
    order: tuple[int, ...] | None = None
    #: What this rank keeps of it, if not all.
    share: Cut | None = None
    #: Whether this rank holds zeros for it: a bias must be in the ranks' sum only once.
    zeroed: bool = False

    @property
    def key(self) -> Origin:
        return self.origins[0]

    @property
    def own_shape(self) -> tuple[int, ...]:
        shape = list(self.shape)
        if self.share:
            shape[self.share.axis] = len(self.share.kept)
        return tuple(shape)

    @property
    def size(self) -> int:
        return math.prod(self.own_shape)

    def keeping(self, axis: int, kept: range | None) -> "Param":
        return self if kept is None else replace(self, share=Cut(axis, kept))


#: By `Param.key`. None is the activations' dtype.
Formats = Mapping[Origin, WeightFormat | None]


def vector(name: str, *shape: int) -> Param:
    return Param(shape, (Origin(name, shape),))


def matrix(name: str, rows: int, columns: int, precision: Precision = "usual") -> Param:
    return Param((rows, columns), (Origin(name, (rows, columns), "Linear"),), precision)


def rows_of(fused: Param, rows: range) -> Param:
    """One of the parameters that a checkpoint stores above each other."""
    origins = tuple(origin._replace(cut=Cut(ROWS, rows)) for origin in fused.origins)
    return replace(fused, shape=(len(rows), *fused.shape[1:]), origins=origins)


def rows_of_groups(
    param: Param, widths: Sequence[int], kept: range, interleaved: bool = False
) -> Param:
    """The kept groups' rows of some features, one feature after another.

    A group has `widths` rows of each. They are stored feature by feature, or if `interleaved` group
    by group.
    """
    groups, rows = param.shape[0] // sum(widths), list[int]()
    for before, width in zip(accumulate(widths, initial=0), widths, strict=False):
        first, step = (before, sum(widths)) if interleaved else (before * groups, width)
        rows += (first + group * step + i for group in kept for i in range(width))
    if rows == list(range(param.shape[0])):
        return param
    return replace(param, shape=(len(rows), *param.shape[1:]), order=tuple(rows))
