"""From token-major blocks to head-major pages: exact."""

from ...ops.interfaces import Bound
from ...ops.kv_move_interfaces import KvImportKernel
from ...reference.ops.kv_moves import KvImportSpec
from ..harness.budget import Expected
from ..harness.buffers import Buffers
from ..harness.record import Tensors
from .shared.kv_blocks import BlocksCase, BlocksRecord, offsets_in_page
from .shared.layouts import shifted


class KvImportRecord(BlocksRecord):
    op = "kv_import"

    def spec(self, case: BlocksCase) -> KvImportSpec:
        return KvImportSpec(case.layout)

    def bind(
        self, kernel: KvImportKernel, case: BlocksCase, inputs: Tensors, buffers: Buffers
    ) -> Bound:
        blocks = buffers.input("blocks", shifted(inputs["blocks"], case.first))
        pages = buffers.updated("pages", inputs["pages"], rows=True, first=case.first)
        return kernel.bind(pages, blocks, buffers.input("token_major", inputs["token_major"]))

    def expected(self, case: BlocksCase, inputs: Tensors) -> dict[str, Expected]:
        pages, offsets = inputs["pages"].clone(), offsets_in_page(case.layout)
        for block, data in zip(inputs["blocks"], inputs["token_major"], strict=True):
            if block >= 0:
                pages[block, offsets] = data
        return {"pages": Expected(pages)}


RECORD = KvImportRecord()
