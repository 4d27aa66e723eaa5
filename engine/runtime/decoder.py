"""A loaded model. A forward pass is a list of calls, bound once to a step's buffers.

The residual stream is fp32. Each norm first adds the previous block's output to it.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...ops.definitions import AddKernel
from ...ops.op import Bound
from ..blocks.block import Block, Own, Step, start_of_tail
from ..blocks.parts import LoadedNorm
from ..blocks.vocabulary import Vocabulary
from ..parallel.ranks import Ranks
from .buffers import Batch


class Paged(NamedTuple):
    """A block's state: its part of the pool, which group's tables address that, and its kernels."""

    memory: Tensor
    group: int
    kernels: Mapping[str, Any]


class Loaded(NamedTuple):
    block: Block
    parts: Mapping[str, Any]

    def own(self, batch: Batch, state: Paged | None) -> Own:
        own = Own(**self.parts, **batch.scratch(self.block.scratch(batch.step.normed.dtype)))
        if state:
            own.memory, own.tables, own.slots = state.memory, *batch.addresses(state.group)
            vars(own).update(state.kernels)
        return own

    def bind(
        self, own: Own, s: Step, before: Block | None, after: Bound | None = None
    ) -> Iterator[Bound]:
        """Its calls, which follow those of the block `before`. With none, it starts the stream."""
        yield self.enter(s, before) if before else s.residual.zero_
        yield from self.block.bind_whole(own, s)
        if after:
            yield after
        if self.block.gain:
            yield own.add.bind(s.output, s.residual, None, self.block.scale, own.stream_gain)

    def enter(self, s: Step, before: Block | None) -> Bound:
        """Adds the last output to the stream, unless a gain did, and makes this block's input."""
        scale = before.scale if before and not before.gain else 0
        if self.block.norm:
            norm: LoadedNorm = self.parts["norm"]
            return norm.bind(s.output[:, None], s.normed[:, None], s.residual[:, None], scale)
        add: AddKernel = self.parts["add"]
        return add.bind(s.output, s.residual, s.normed if self.block.raw else None, scale)


@dataclass(frozen=True)
class Decoder:
    """With `ranks` it is one rank's share."""

    #: The vocabulary comes first.
    blocks: Sequence[Loaded]
    dtype: torch.dtype
    device: torch.device
    ranks: Ranks | None
    #: Each is told, before a step, how many positions that needs.
    growing: Sequence[Callable[[int], None]]

    @property
    def vocabulary(self) -> Vocabulary:
        block = self.blocks[0].block
        assert isinstance(block, Vocabulary)
        return block

    @property
    def sampler(self) -> Any:
        return self.blocks[0].parts["sampler"]

    def bind(
        self,
        batch: Batch,
        states: Sequence[Paged | None],
        after: Callable[[int, Own], object] | None = None,
        ends: Batch | None = None,
    ) -> Iterator[Bound]:
        """From the token ids to the final hidden states. `after` runs after each block.

        With `ends`, a batch of one token a sequence, only each sequence's last state is certain.
        """
        s = batch.step._replace(sum_ranks=self.ranks.sum if self.ranks else None)
        before, widen = None, None
        tail = start_of_tail([one.block for one in self.blocks], self.dtype)
        for index, (one, state) in enumerate(zip(self.blocks, states, strict=True)):
            if ends and index == tail:
                narrow, widen = batch.narrowing()
                yield narrow
                batch, s = ends, ends.step._replace(sum_ranks=s.sum_ranks)
            own = one.own(batch, state)
            yield from one.bind(own, s, before, partial(after, index, own) if after else None)
            before = one.block
        yield self.blocks[0].enter(s, before)
        if widen:
            yield widen

    def bind_head(self, hidden: Tensor, logits: Tensor) -> list[Bound]:
        """The logits are fp32."""
        gather, ranks = (self.ranks.gather, self.ranks.place.ranks) if self.ranks else (None, 1)
        own = Own(**self.blocks[0].parts)
        return list(self.vocabulary.bind_head(own, hidden, logits, gather, ranks))
