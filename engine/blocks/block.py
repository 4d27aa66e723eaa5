"""What every block provides, and what it is given in a step."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ...ops.op import Bound
from ...reference.ops.add import AddSpec
from ..cache.states import State
from .param import Param
from .parts import LoadedNorm, Norm, Number, Part, Weightless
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
    #: The fp32 stream, with the outputs of all blocks before this one.
    residual: Tensor
    #: Sums a tensor over the ranks, in place. None if there is only one.
    sum_ranks: Callable[[Tensor], object] | None = None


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
    #: With none, it takes the same input as the block before it; or if `raw`, the stream itself.
    norm: Norm | None
    raw: bool = False
    #: Applies to its output, before that joins the stream.
    out_norm: Norm | None = None
    scale: float = 1
    #: One number that multiplies the stream, once its output has joined that.
    gain: Param | None = None
    #: The earlier layer whose state it reads, in the place of one of its own.
    borrows_from: int | None = None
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
        adds = self.gain or not self.norm
        common: dict[str, Part | None] = {
            "norm": self.norm,
            "out_norm": self.out_norm,
            "stream_gain": Number(self.gain) if self.gain else None,
            "add": Weightless(AddSpec(self.hidden, dtype)) if adds else None,
        }
        return {**{name: part for name, part in common.items() if part}, **self.parts(dtype)}

    def bind_whole(self, own: Own, s: Step) -> Iterator[Bound]:
        """`bind`, and what makes its output ready for the stream."""
        yield from self.bind(own, s)
        if s.sum_ranks and self.rank is not None:
            yield partial(s.sum_ranks, s.output)
        if self.out_norm:
            yield own.out_norm.bind(s.output[:, None], s.output[:, None])


def start_of_tail(blocks: Sequence[Block], dtype: torch.dtype) -> int:
    """The first block of the last layers, if those only borrow state; or else the blocks' count.

    They keep nothing of a token, so they need to run only for the tokens whose logits are wanted.
    """
    last = max((i for i, block in enumerate(blocks) if block.state(dtype)), default=0)
    borrowing = (i for i in range(last, len(blocks)) if blocks[i].borrows_from is not None)
    return next(borrowing, len(blocks))


def bind_stream_norm(norm: LoadedNorm, s: Step, out: Tensor) -> Bound:
    """Another norm of the stream, which stays as it is."""
    return norm.bind(s.normed[:, None], out[:, None], s.residual[:, None], 0.0)
