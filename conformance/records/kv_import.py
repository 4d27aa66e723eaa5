"""From token-major blocks to head-major pages: exact."""

from ..harness.budget import Expected
from ..harness.record import Tensors
from .shared.kv_blocks import BlocksCase, BlocksRecord, offsets_in_page


class KvImportRecord(BlocksRecord):
    op = "kv_import"

    def expected(self, case: BlocksCase, inputs: Tensors) -> dict[str, Expected]:
        pages, offsets = inputs["pages"].clone(), offsets_in_page(case.layout)
        for block, data in zip(inputs["blocks"], inputs["token_major"], strict=True):
            if block >= 0:
                pages[block, offsets] = data
        return {"pages": Expected(pages)}


RECORD = KvImportRecord()
