"""From head-major pages to token-major blocks: exact."""

from ..harness.budget import Expected
from ..harness.record import Tensors
from .shared.kv_blocks import BlocksCase, BlocksRecord, offsets_in_page


class KvExportRecord(BlocksRecord):
    op = "kv_export"

    def expected(self, case: BlocksCase, inputs: Tensors) -> dict[str, Expected]:
        token_major = inputs["pages"][inputs["blocks"]][:, offsets_in_page(case.layout)]
        token_major[inputs["blocks"] < 0] = 0
        return {"token_major": Expected(token_major)}


RECORD = KvExportRecord()
