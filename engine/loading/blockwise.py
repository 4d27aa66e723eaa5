"""Runs a model a block at a time, so that only one block's weights are in memory."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ...ops.layers.kv_cache import allocate_pages
from ..blocks.block import Block
from ..cache import sequences
from ..planning.plan import BlockPlan
from ..runtime.buffers import Batch, StepBuffers
from ..runtime.decoder import Decoder, Loaded, Paged
from ..runtime.inputs import Extent, Inputs
from .loader import Loader
from .model import Model


class Blockwise:
    """Each window of tokens is a sequence of its own. `run` takes the plan's blocks in order."""

    def __init__(self, model: Model, windows: Sequence[list[int]]) -> None:
        checkpoint = model.fetch()
        self.plan = plan = model.plan
        self._kernels = model.kernels
        self._loader = Loader(plan, checkpoint, model.kernels)
        self._longest = max(map(len, windows))
        self._pages = plan.cache.blocks_for(self._longest, self._longest)
        self._batches = [self._batch(window) for window in windows]
        self._before: Block | None = None
        owners = [one for one in plan.blocks if one.state]
        self._groups = {
            owners[member].block.layer: number
            for number, group in enumerate(plan.cache.groups)
            for member in group.members
        }
        self._states = dict(zip((o.block.layer for o in owners), plan.cache.states, strict=True))
        #: Each window's state, for the layers that later ones borrow from.
        self._lent: dict[int | None, list[Paged]] = {
            one.block.borrows_from: [] for one in plan.blocks if one.block.borrows_from is not None
        }

    def load(self, one: BlockPlan) -> Loaded:
        loaded = self._loader.load(one)
        for table in self._loader.tables.values():
            table.fill_to(self._longest)
        return loaded

    def run(self, loaded: Loaded) -> None:
        for batch, state in zip(self._batches, self._paged(loaded.block), strict=False):
            for call in loaded.bind(loaded.own(batch, state), batch.step, self._before):
                call()
        self._before = loaded.block

    def logits(self, first: int) -> Iterator[Tensor]:
        """After the last block, each window's logits from position `first` on."""
        plan = self.plan
        ends = self.load(plan.blocks[0])
        decoder = Decoder([ends], plan.dtype, plan.device, None, ())
        for batch in self._batches:
            ends.enter(batch.step, self._before)()
            hidden = batch.step.normed[first:]
            logits = hidden.new_empty(len(hidden), plan.vocab_size, dtype=torch.float32)
            for call in decoder.bind_head(hidden, logits):
                call()
            yield logits

    def _batch(self, window: list[int]) -> Batch:
        plan, count, layout = self.plan, len(window), self.plan.cache
        cache = sequences.Cache(self._pages, layout.block_size, layout.retentions, False)
        cache.match_prefix(seq := sequences.Sequence(window))
        cache.reserve(seq, count)
        inputs = Inputs(Extent(count, 1, -(-count // layout.block_size)), layout, plan.device)
        inputs.upload(inputs.write({seq: count}))
        blocks = (one.block for one in plan.blocks)
        buffers = StepBuffers(plan.description.vocabulary, blocks, plan.dtype, plan.device, inputs)
        return Batch(buffers, count, 1)

    def _paged(self, block: Block) -> Iterator[Paged | None]:
        if block.borrows_from is not None:
            yield from self._lent[block.borrows_from]
        elif not block.state(self.plan.dtype):
            yield from [None] * len(self._batches)
        else:
            state = self._states[block.layer]
            kernels: dict[str, Any] = {
                role: self._kernels.build(spec, role, block.layer)
                for role, spec in state.specs().items()
            }
            for _ in self._batches:
                pages = allocate_pages(self._pages, state.page_bytes, self.plan.device)
                paged = Paged(state.view(pages), self._groups[block.layer], kernels)
                if block.layer in self._lent:
                    self._lent[block.layer].append(paged)
                yield paged
