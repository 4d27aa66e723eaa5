"""Runs the decoder on a scheduled batch."""

import contextlib
import functools
from collections.abc import Mapping

import torch
from torch import Tensor

from ...accelerated.cpu.call import joined
from ...accelerated.cuda.capture import Capturer
from ...accelerated.tensors import upload
from ...ops.layers.kv_cache import allocate_pages
from ...ops.op import Bound
from ..cache.layout import CacheLayout
from ..planning.kernels import Kernels
from .buffers import Batch, StepBuffers
from .decoder import Decoder, Paged
from .graphs import DecodeGraphs, bucket_sizes
from .inputs import Extent, Inputs, S

_BOUND_SHAPES = 64
_JOINED_TOKENS = 32  # in a larger step Python costs nothing, and Ctrl-C needs the gaps


class Runner:
    """Owns the pool and the buffers. What it returns is overwritten by the next call."""

    def __init__(
        self,
        decoder: Decoder,
        kernels: Kernels,
        layout: CacheLayout,
        *,
        num_blocks: int,
        tokens: int,
        seqs: int,
        positions: int,
    ) -> None:
        self.decoder, device = decoder, decoder.device
        self.pool = allocate_pages(num_blocks, layout.block_bytes, device)
        self.states = states = _paged_states(decoder, kernels, layout, self.pool)
        most = Extent(tokens, seqs, -(-positions // layout.block_size))
        self.inputs = Inputs(most, layout, device)
        blocks = (one.block for one in decoder.blocks)
        self.buffers = buffers = StepBuffers(
            decoder.vocabulary, blocks, decoder.dtype, device, self.inputs
        )
        self._rows = torch.empty(seqs, dtype=torch.int64, device=device)
        self.graphs = DecodeGraphs()

        # These do not refer to self, so that dropping the LLM frees its memory at once.
        @functools.lru_cache(_BOUND_SHAPES)
        def forward(tokens: int, seqs: int, every_row: bool = True) -> list[Bound]:
            ends = None if every_row or tokens == seqs else Batch(buffers, seqs, seqs)
            calls = decoder.bind(Batch(buffers, tokens, seqs), states, ends=ends)
            return joined(calls) if tokens <= _JOINED_TOKENS else list(calls)

        @functools.lru_cache(_BOUND_SHAPES)
        def head(rows: int, gathered: bool) -> tuple[list[Bound], Tensor]:
            hidden = buffers.last_hidden if gathered else buffers.normed
            logits = buffers.logits[:rows]
            return decoder.bind_head(hidden[:rows], logits), logits

        self._forward, self._head = forward, head
        #: The rows of each call of the LM head since the last forward pass.
        self.head_rows: list[int] = []

    def capture(self, capturer: Capturer) -> None:
        """From now on, a step with one token for each sequence is replayed as a graph."""
        most = self.inputs.most
        # The largest comes first, so that the others find room in its scratch memory.
        for size in reversed(bucket_sizes(min(most.tokens, most.seqs))):
            self.prepare(self.inputs.pad(Extent(0, 0, 0), size))
            step = functools.partial(_run, self.decoder.device, *self._forward(size, size))
            step()
            self.graphs.add(size, capturer.record(step), step)

    def forward(self, batch: Mapping[S, int]) -> None:
        """Computes each sequence's next tokens. They become rows, in the batch's order."""
        self.run(self.inputs.write(batch))

    def run(self, extent: Extent) -> None:
        """Computes the batch that is in `inputs`."""
        self.head_rows.clear()
        if size := self.graphs.size_for(extent):
            self.prepare(self.inputs.pad(extent, size))
            _run(self.decoder.device, self.graphs.replays[size])
        else:
            self.prepare(extent)
            _run(self.decoder.device, *self._forward(extent.tokens, extent.seqs, extent.every_row))

    def prepare(self, extent: Extent) -> None:
        self.inputs.upload(extent)
        longest = max(self.inputs.host.seq_lens[: extent.seqs].tolist())
        for grow in self.decoder.growing:
            grow(longest)

    def logits(self, rows: list[int]) -> Tensor:
        """The fp32 logits of these rows of the last forward pass: at most `seqs` of them."""
        b, count = self.buffers, len(rows)
        if gathered := rows != list(range(count)):  # a decode step's are already in place
            indices = upload(self._rows[:count], torch.tensor(rows, device="cpu"))
            torch.index_select(b.normed, 0, indices, out=b.last_hidden[:count])
        head, logits = self._head(count, gathered)
        _run(self.decoder.device, *head)
        self.head_rows.append(count)
        return logits

    def check(self) -> None:
        """Raises if its results can no longer be trusted."""

    def hurry(self) -> None:
        """From now on, gives up on a silent rank sooner. A signal handler may call this."""


def _run(device: torch.device, *calls: Bound) -> None:
    with contextlib.ExitStack() as stack:
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        if torch.is_autocast_enabled(device.type):  # it would change the reference's dtypes
            stack.enter_context(torch.autocast(device.type, enabled=False))
        for call in calls:
            call()


def _paged_states(
    decoder: Decoder, kernels: Kernels, layout: CacheLayout, pool: Tensor
) -> list[Paged | None]:
    """For each block."""
    blocks = [one.block for one in decoder.blocks]
    owners = [i for i, block in enumerate(blocks) if block.state(decoder.dtype)]
    paged: list[Paged | None] = [None] * len(blocks)
    for number, group in enumerate(layout.groups):
        start = 0
        for member in group.members:
            state, layer = layout.states[member], blocks[owners[member]].layer
            memory = state.view(pool[:, start : (start := start + state.page_bytes)])
            for user in (
                owners[member],
                *(i for i, b in enumerate(blocks) if b.borrows_from == layer),
            ):
                specs = state.specs().items()
                built = {
                    role: kernels.build(spec, role, blocks[user].layer) for role, spec in specs
                }
                paged[user] = Paged(memory, number, built)
    return paged
