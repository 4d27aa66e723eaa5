"""What every block provides, and what it is given in a step."""

from collections.abc import Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ...ops.op import Bound
from ..cache.states import State
from .parts import Norm, Part
from .split import Split


class Scratch(NamedTuple):
    """A buffer with a row for each token. Blocks that ask for the same one share it."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    #: A constant that it holds throughout.
    fill: float | None = None


class Step(NamedTuple):
    """The buffers that all blocks have, cut to one batch. Their rows are its tokens."""

    token_ids: Tensor
    positions: Tensor
    #: For each sequence: its tokens in this step, and its length with them.
    query_lens: Tensor
    seq_lens: Tensor
    #: A block reads `normed`, and writes `output`.
    normed: Tensor
    output: Tensor


#: By their names, a block's loaded parts and its scratch. One with a state also has that state's
#: kernels, its `memory` in the pool, and the batch's `tables` and `slots`, which address that.
Own = SimpleNamespace


@dataclass(frozen=True, kw_only=True)
class Block:
    """One branch off the residual stream: residual += scale * block(norm(residual)).

    It is a description, and holds no tensor. Planning, loading and running ask it these questions,
    and never what kind of block it is.
    """

    hidden: int
    #: None outside the layers.
    layer: int | None
    #: With none, it takes the same input as the block before it.
    norm: Norm | None
    #: Applies to its output, before that joins the stream.
    out_norm: Norm | None = None
    scale: float = 1
    #: None if this rank has all of it. Otherwise its output is summed over the ranks.
    rank: int | None = None

    def parts(self, dtype: torch.dtype) -> dict[str, Part]:
        raise NotImplementedError

    def scratch(self, dtype: torch.dtype) -> dict[str, Scratch]:
        return {}

    def state(self, dtype: torch.dtype) -> State | None:
        """What it keeps of each sequence between steps."""
        return None

    def shard(self, split: Split) -> Self:
        """One rank's share. By default every rank computes the whole block."""
        return self

    def bind(self, own: Own, s: Step) -> Iterator[Bound]:
        """The calls that lead from `s.normed` to `s.output`."""
        raise NotImplementedError

    def calibrate(self, own: Own, state: State) -> tuple[dict[str, Tensor | None], bool]:
        """Suits it to a quantized state, once it has run on a sample without one.

        Returns what `bind` is to find beside its parts, and whether the format still serves badly.
        """
        return {}, False

    def all_parts(self, dtype: torch.dtype) -> dict[str, Part]:
        norms = {"norm": self.norm, "out_norm": self.out_norm}
        return {**{name: norm for name, norm in norms.items() if norm}, **self.parts(dtype)}
