"""Deals a block's heads or features out to the ranks. The first ranks get the larger shares."""

from dataclasses import dataclass

from ...registry import UnsupportedError
from .param import Formats, Param

_WHOLE_VECTORS = 32


@dataclass(frozen=True)
class Split:
    """If any rank's share cannot be made, every rank raises."""

    rank: int
    ranks: int
    formats: Formats
    #: Whether the checkpoint has those formats. A conversion comes after the cut.
    ready_quantized: bool

    def uncut(self, param: Param) -> int:
        """How many of a matrix's columns must stay together."""
        if not ((format := self.formats[param.key]) and self.ready_quantized):
            return 1
        if format.reordered:
            raise UnsupportedError(f"{param.key.name} has act-order, and cannot be cut by columns")
        return format.group if format.groups(param.shape[1]) > 1 else format.uncut

    def columns(self, what: str, param: Param) -> range:
        """Cuts between the format's blocks where it can, so that rounding is as it is unsplit."""
        format, width = self.formats[param.key], param.shape[1]
        unit = max(format.group, format.block) if format else _WHOLE_VECTORS
        least = self.uncut(param)
        if -(-width // unit) < self.ranks:
            unit = least
        return dealt(what, range(width), unit, self.ranks)[self.rank]


def dealt(what: str, whole: range, unit: int, ranks: int) -> list[range]:
    units = -(-len(whole) // unit)
    if units < ranks:
        together = f", which stay together in groups of {unit}," * (unit > 1)
        raise UnsupportedError(f"{len(whole)} {what}{together} are too few for {ranks} ranks")
    each, extra = divmod(units, ranks)
    starts = [(rank * each + min(rank, extra)) * unit for rank in range(ranks + 1)]
    return [whole[starts[rank] : starts[rank + 1]] for rank in range(ranks)]
