from collections.abc import Iterator
from typing import Annotated

import torch
from torch import Tensor

from ...reference.ops.attention import KvWriteSpec
from ..op import Arguments, Bound, Implementation, Op, Reads, Updates
from ..small_cases import SLOTS, full_pages, random, small_caches

__all__ = ["KvWriteKernel", "KvWriteSpec"]


class KvWriteKernel(Implementation):
    spec: KvWriteSpec

    def bind(
        self,
        key: Annotated[Tensor, Reads("tokens layout.kv_heads head_dim", strided=True)],
        value: Annotated[Tensor, Reads("tokens layout.kv_heads head_dim", strided=True)],
        slots: Annotated[
            Tensor, Reads("tokens", torch.int64, into="pages", per="layout.block_size")
        ],
        pages: Annotated[Tensor, Updates("pool layout.page_bytes", torch.uint8, strided=True)],
    ) -> Bound:
        return lambda: self.spec.layout.write(pages, key, value, slots)


class KvWriteOp(Op):
    reference = KvWriteKernel
    stand_ins = staticmethod(small_caches)

    def small_case(
        self, kernel: KvWriteKernel, spec: KvWriteSpec, device: torch.device
    ) -> Iterator[Arguments]:
        layout, slots = spec.layout, torch.tensor(SLOTS, device=device)
        key, value = 4 * random(spec.dtype, device, 2, len(slots), layout.kv_heads, spec.head_dim)
        yield {"key": key, "value": value, "slots": slots, "pages": full_pages(layout, device)}

    def run(
        self, kernel: KvWriteKernel, spec: KvWriteSpec, arguments: Arguments
    ) -> dict[str, Tensor]:
        """What the pages hold, and not their bytes: some codecs leave a kernel a choice."""
        pages = super().run(kernel, spec, arguments)["pages"]
        slots = torch.arange(len(pages) * spec.layout.block_size, device=pages.device)
        return dict(zip(("key", "value"), spec.layout.read(pages, slots), strict=True))
