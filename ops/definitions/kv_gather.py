from collections.abc import Iterator
from typing import Annotated

import torch
from torch import Tensor

from ...reference.ops.kv_moves import KvGatherSpec, gather
from ..op import Arguments, Bound, Implementation, Op, Reads, Writes
from ..small_cases import SLOTS, full_pages, small_caches

__all__ = ["KvGatherKernel", "KvGatherSpec"]


class KvGatherKernel(Implementation):
    spec: KvGatherSpec

    def bind(
        self,
        pages: Annotated[Tensor, Reads("pool layout.page_bytes", torch.uint8, strided=True)],
        slots: Annotated[
            Tensor, Reads("tokens", torch.int64, into="pages", per="layout.block_size")
        ],
        key: Annotated[Tensor, Writes("tokens layout.kv_heads head_dim", strided=True)],
        value: Annotated[Tensor, Writes("tokens layout.kv_heads head_dim", strided=True)],
    ) -> Bound:
        def call() -> None:
            key[:], value[:] = gather(self.spec.layout, pages, slots)

        return call


class KvGatherOp(Op):
    reference = KvGatherKernel
    in_models = False
    stand_ins = staticmethod(small_caches)

    def small_case(
        self, kernel: KvGatherKernel, spec: KvGatherSpec, device: torch.device
    ) -> Iterator[Arguments]:
        yield {
            "pages": full_pages(spec.layout, device),
            "slots": torch.tensor(SLOTS, device=device),
        }
