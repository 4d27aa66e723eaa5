"""The tensors that steps work in, allocated once."""

from collections.abc import Iterable, Mapping
from functools import partial

import torch
from torch import Tensor

from ...ops.op import Bound
from ..blocks.block import Block, Scratch, Step
from ..blocks.vocabulary import Vocabulary
from .inputs import Inputs


class StepBuffers:
    """Room for the largest step that `inputs` can describe."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        blocks: Iterable[Block],
        dtype: torch.dtype,
        device: torch.device,
        inputs: Inputs,
    ) -> None:
        (tokens, seqs, *_), hidden = inputs.most, vocabulary.hidden
        empty = partial(torch.empty, device=device)
        self.inputs = inputs.on_device
        self.residual = empty(tokens, hidden, dtype=torch.float32)
        self.normed, self.output = empty(2, tokens, hidden, dtype=dtype)
        self.last_hidden = empty(seqs, hidden, dtype=dtype)
        self.logits = empty(seqs, vocabulary.size, dtype=torch.float32)
        self.scratch: dict[tuple[str, Scratch], Tensor] = {}
        for name, one in {entry for block in blocks for entry in block.scratch(dtype).items()}:
            self.scratch[name, one] = buffer = empty(tokens, *one.shape, dtype=one.dtype)
            if one.fill is not None:
                buffer.fill_(one.fill)


class Batch:
    """The buffers, cut to a step of `tokens` tokens from `seqs` sequences."""

    def __init__(self, b: StepBuffers, tokens: int, seqs: int) -> None:
        inputs = b.inputs
        self.step = Step(
            inputs.token_ids[:tokens],
            inputs.positions[:tokens],
            inputs.query_lens[:seqs],
            inputs.seq_lens[:seqs],
            b.normed[:tokens],
            b.output[:tokens],
            b.residual[:tokens],
        )
        self._tables = inputs.block_tables[:, :seqs].unbind()
        self._slots = inputs.slots[:, :tokens].unbind()
        self._scratch = {key: buffer[:tokens] for key, buffer in b.scratch.items()}

    def scratch(self, wanted: Mapping[str, Scratch]) -> dict[str, Tensor]:
        return {name: self._scratch[name, one] for name, one in wanted.items()}

    def addresses(self, group: int) -> tuple[Tensor, Tensor]:
        return self._tables[group], self._slots[group]

    def narrowing(self) -> tuple[Bound, Bound]:
        """One call moves each sequence's last token to the front, as in a step of only those.

        The other moves their `normed` back to where the tokens were.
        """
        s = self.step
        rows = torch.empty_like(s.query_lens, dtype=torch.int64)
        by_token = s.token_ids, s.positions, s.normed, s.output, s.residual, *self._scratch.values()

        def narrow() -> None:
            rows.copy_(s.query_lens.cumsum(0) - 1)
            s.query_lens.fill_(1)
            for buffer in by_token:
                buffer[: len(rows)] = buffer[rows]

        def widen() -> None:
            s.normed[rows] = s.normed[: len(rows)].clone()

        return narrow, widen
