"""A model's two ends: the embedding, and the LM head with its sampler. They may share a matrix."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import torch
from torch import Tensor

from ...ops.op import Bound
from ...reference.ops.sample import SampleSpec
from ...reference.ops.softcap import SoftcapSpec
from .block import Block, Own, Step
from .param import ROWS, Origin, Param
from .parts import Lookup, Part, Projection, Table, Weightless
from .split import Split, dealt


@dataclass(frozen=True, kw_only=True)
class Vocabulary(Block):
    """As a block it is the embedding, which starts the residual stream. Its norm ends that."""

    size: int
    tied: bool
    embedding_name: str
    head_name: str
    #: Whether an embedding that is not tied is quantized in the checkpoint, and stays so.
    quantized: bool = False
    logits_scale: float = 1
    #: The logits become softcap * tanh(logits / softcap).
    softcap: float | None = None
    #: This rank's tokens, if not all.
    share: range | None = None

    def parts(self, dtype: torch.dtype) -> dict[str, Part]:
        shape = self.size, self.hidden
        embedding = Origin(self.embedding_name, shape, "Embedding")
        head = Origin(self.head_name, shape, "Head")
        weight = Param(shape, (embedding, head) if self.tied else (head,), "int8")
        parts: dict[str, Part] = {}
        if self.quantized and not self.tied:
            parts["table"] = Lookup([Param(shape, (embedding,), "int8").keeping(ROWS, self.share)])
        elif not self.tied:
            parts["table"] = Table(Param(shape, (embedding,)).keeping(ROWS, self.share))
        if self.softcap:
            parts["softcap"] = Weightless(SoftcapSpec(self.size))
        return parts | {
            "head": Projection([weight.keeping(ROWS, self.share)]),
            "sampler": Weightless(SampleSpec(self.size, torch.float32)),
        }

    def shard(self, split: Split) -> Self:
        shares = dealt("tokens in the vocabulary", range(self.size), 1, split.ranks)
        return replace(self, rank=split.rank, share=shares[split.rank])

    def bind(self, own: Own, s: Step) -> Iterator[Bound]:
        table, share = own.head if self.tied else own.table, self.share
        rows = table.__getitem__ if isinstance(table, Tensor) else table.kernels[0].rows

        def embed() -> None:
            s.output.copy_(rows(s.token_ids))

        def embed_own_tokens() -> None:
            assert share
            ids = s.token_ids.clamp(share.start, share.stop - 1)
            s.output.copy_(rows(ids - share.start)).masked_fill_((ids != s.token_ids)[:, None], 0)

        yield embed_own_tokens if share else embed

    def bind_head(
        self,
        own: Own,
        hidden: Tensor,
        logits: Tensor,
        gather: Callable[[Tensor], list[Tensor]] | None,
        ranks: int,
    ) -> Iterator[Bound]:
        """`gather` gives every rank's tensor, if there are several."""
        own_logits = logits[:, : len(self.share)] if self.share else logits
        yield from own.head.bind(hidden, own_logits, self.logits_scale)
        if gather and self.share:
            yield partial(_gather_shares, logits.tensor_split(ranks, dim=1), gather)
        if self.softcap:
            yield own.softcap.bind(logits, self.softcap)


def _gather_shares(shares: Sequence[Tensor], gather: Callable[[Tensor], list[Tensor]]) -> None:
    """Each rank has put its logits in the first share, and no other share is wider."""
    for share, part in zip(shares, gather(shares[0].contiguous()), strict=True):
        share.copy_(part[:, : share.shape[1]])
