"""Copying blocks within a cache: exact."""

from ...ops.interfaces import Bound
from ...ops.kv_move_interfaces import KvCopyKernel
from ...reference.ops.kv_moves import KvCopySpec
from ..harness.budget import Expected
from ..harness.buffers import Buffers
from ..harness.record import Tensors
from .shared.kv_blocks import BlocksCase, BlocksRecord
from .shared.layouts import shifted


class KvCopyRecord(BlocksRecord):
    op = "kv_copy"

    def spec(self, case: BlocksCase) -> KvCopySpec:
        return KvCopySpec(case.layout)

    def bind(
        self, kernel: KvCopyKernel, case: BlocksCase, inputs: Tensors, buffers: Buffers
    ) -> Bound:
        pairs = (buffers.input(n, shifted(inputs[n], case.first)) for n in ("blocks", "others"))
        pages = buffers.updated("pages", inputs["pages"], rows=True, first=case.first)
        return kernel.bind(pages, *pairs)

    def expected(self, case: BlocksCase, inputs: Tensors) -> dict[str, Expected]:
        pages = inputs["pages"].clone()
        for source, target in zip(
            inputs["blocks"].tolist(), inputs["others"].tolist(), strict=True
        ):
            if source >= 0 and target >= 0:
                pages[target] = inputs["pages"][source]
        return {"pages": Expected(pages)}


RECORD = KvCopyRecord()
