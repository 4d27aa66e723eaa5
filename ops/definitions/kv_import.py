from collections.abc import Iterator
from typing import Annotated

import torch
from torch import Tensor

from ...reference.ops.kv_moves import KvImportSpec, import_blocks
from ..op import Arguments, Bound, Implementation, Op, Reads, Updates
from ..small_cases import full_pages, small_caches

__all__ = ["KvImportKernel", "KvImportSpec"]


class KvImportKernel(Implementation):
    spec: KvImportSpec

    def bind(
        self,
        pages: Annotated[Tensor, Updates("pool layout.page_bytes", torch.uint8, strided=True)],
        blocks: Annotated[Tensor, Reads("blocks", torch.int64, into="pages")],
        token_major: Annotated[
            Tensor, Reads("blocks layout.block_size layout.kv_heads layout.slot_bytes", torch.uint8)
        ],
    ) -> Bound:
        return lambda: import_blocks(self.spec.layout, pages, blocks, token_major)


class KvImportOp(Op):
    reference = KvImportKernel
    in_models = False
    stand_ins = staticmethod(small_caches)

    def small_case(
        self, kernel: KvImportKernel, spec: KvImportSpec, device: torch.device
    ) -> Iterator[Arguments]:
        layout, blocks = spec.layout, torch.tensor([3, 0, -1], device=device)
        pages = full_pages(layout, device)
        data = pages[: len(blocks)].clone().unflatten(1, (layout.block_size, layout.kv_heads, -1))
        yield {"pages": pages, "blocks": blocks, "token_major": data}
