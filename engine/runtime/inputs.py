"""What a step is told of its batch: tokens, positions and pages."""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...accelerated.tensors import upload
from ..cache.layout import CacheLayout
from ..cache.sequences import Sequence

S = TypeVar("S", bound=Sequence)
_NO_SLOT = -1


class Extent(NamedTuple):
    """How much of the inputs a batch takes. `blocks` is the length of its longest block table."""

    tokens: int
    seqs: int
    blocks: int
    #: If not, only the logits of each sequence's last token will be asked for.
    every_row: bool = True


class Fields(NamedTuple):
    """Tensors, or arrays. A sequence has a block table, and a token a slot, for each group."""

    token_ids: Any
    positions: Any
    slots: Any
    block_tables: Any
    seq_lens: Any
    query_lens: Any

    def within(self, extent: Extent) -> "Fields":
        tokens, seqs, blocks, _ = extent
        return Fields(
            self.token_ids[:tokens],
            self.positions[:tokens],
            self.slots[:, :tokens],
            self.block_tables[:, :seqs, :blocks],
            self.seq_lens[:seqs],
            self.query_lens[:seqs],
        )


class Inputs:
    """The host writes `host`, and kernels read `on_device`. On the CPU they are one memory."""

    def __init__(self, most: Extent, layout: CacheLayout, device: torch.device) -> None:
        def zeros(dtype: torch.dtype, *shape: int) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device="cpu")

        self.most, self._groups, self._size = most, layout.retentions, layout.block_size
        tensors = Fields(
            zeros(torch.int64, most.tokens),
            zeros(torch.int32, most.tokens),
            zeros(torch.int64, len(layout.groups), most.tokens),
            zeros(torch.int32, len(layout.groups), most.seqs, most.blocks),
            zeros(torch.int32, most.seqs),
            zeros(torch.int32, most.seqs),
        )
        self.host = Fields(*(tensor.numpy() for tensor in tensors))
        self._mirrored = device != torch.device("cpu")
        self.on_device = Fields(*(t.to(device, copy=self._mirrored) for t in tensors))

    def write(self, batch: Mapping[S, int]) -> Extent:
        """Each sequence's next tokens, and then its drafts, become rows in the batch's order."""
        host, tokens, blocks = self.host, 0, 0
        for index, (seq, count) in enumerate(batch.items()):
            start, end = seq.computed, seq.computed + count
            positions, rows = range(start, end), slice(tokens, tokens := tokens + count)
            host.token_ids[rows] = seq.tokens[start:end] + seq.drafts
            host.positions[rows] = positions
            host.query_lens[index], host.seq_lens[index] = count, end
            for group, (retention, table) in enumerate(zip(self._groups, seq.tables, strict=True)):
                drafted = seq.draft_blocks[group] if seq.drafts else []
                read, slots = retention.addresses(table, positions, self._size, drafted)
                host.slots[group, rows] = slots
                host.block_tables[group, index, : len(read)] = read
            blocks = max(blocks, -(-end // self._size))
        return Extent(tokens, len(batch), blocks, any(seq.needs_every_row for seq in batch))

    def pad(self, extent: Extent, size: int) -> Extent:
        """Fills a batch of one token a sequence with rows that write nothing to the cache."""
        host, rows = self.host, slice(extent.seqs, size)
        host.token_ids[rows] = host.positions[rows] = host.block_tables[:, rows, 0] = 0
        host.slots[:, rows] = _NO_SLOT
        host.seq_lens[rows] = host.query_lens[rows] = 1
        return Extent(size, size, max(extent.blocks, 1))

    def upload(self, extent: Extent) -> None:
        if self._mirrored:
            pairs = zip(self.on_device.within(extent), self.host.within(extent), strict=True)
            for target, source in pairs:
                upload(target, torch.from_numpy(source))

    def packed(self, extent: Extent) -> NDArray[np.int64]:
        return np.concatenate(self.host.within(extent), axis=None, dtype=np.int64)

    def unpack(self, extent: Extent, packed: NDArray[np.int64]) -> None:
        for field in self.host.within(extent):
            field[...], packed = packed[: field.size].reshape(field.shape), packed[field.size :]
