from collections.abc import Iterator
from typing import Annotated

import torch
from torch import Tensor

from ...reference.ops.kv_moves import KvCopySpec, copy_blocks
from ..op import Arguments, Bound, Implementation, Op, Reads, Updates
from ..small_cases import full_pages, small_caches

__all__ = ["KvCopyKernel", "KvCopySpec"]


class KvCopyKernel(Implementation):
    spec: KvCopySpec

    def bind(
        self,
        pages: Annotated[Tensor, Updates("pool layout.page_bytes", torch.uint8, strided=True)],
        sources: Annotated[Tensor, Reads("blocks", torch.int64, into="pages")],
        targets: Annotated[Tensor, Reads("blocks", torch.int64, into="pages")],
    ) -> Bound:
        return lambda: copy_blocks(pages, sources, targets)


class KvCopyOp(Op):
    reference = KvCopyKernel
    in_models = False
    stand_ins = staticmethod(small_caches)

    def small_case(
        self, kernel: KvCopyKernel, spec: KvCopySpec, device: torch.device
    ) -> Iterator[Arguments]:
        sources, targets = torch.tensor([[3, -1, 0], [1, 0, 2]], device=device)
        yield {"pages": full_pages(spec.layout, device), "sources": sources, "targets": targets}
