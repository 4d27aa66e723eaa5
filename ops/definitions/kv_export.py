from collections.abc import Iterator
from typing import Annotated

import torch
from torch import Tensor

from ...reference.ops.kv_moves import KvExportSpec, export_blocks
from ..op import Arguments, Bound, Implementation, Op, Reads, Writes
from ..small_cases import full_pages, small_caches

__all__ = ["KvExportKernel", "KvExportSpec"]


class KvExportKernel(Implementation):
    spec: KvExportSpec

    def bind(
        self,
        pages: Annotated[Tensor, Reads("pool layout.page_bytes", torch.uint8, strided=True)],
        blocks: Annotated[Tensor, Reads("blocks", torch.int64, into="pages")],
        token_major: Annotated[
            Tensor,
            Writes("blocks layout.block_size layout.kv_heads layout.slot_bytes", torch.uint8),
        ],
    ) -> Bound:
        return lambda: token_major.copy_(export_blocks(self.spec.layout, pages, blocks))


class KvExportOp(Op):
    reference = KvExportKernel
    in_models = False
    stand_ins = staticmethod(small_caches)

    def small_case(
        self, kernel: KvExportKernel, spec: KvExportSpec, device: torch.device
    ) -> Iterator[Arguments]:
        blocks = torch.tensor([3, 0, -1], device=device)
        yield {"pages": full_pages(spec.layout, device), "blocks": blocks}
