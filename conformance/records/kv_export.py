"""From head-major pages to token-major blocks: exact."""

from ...ops.interfaces import Bound
from ...ops.kv_move_interfaces import KvExportKernel
from ...reference.ops.kv_moves import KvExportSpec
from ..harness.budget import Expected
from ..harness.buffers import Buffers
from ..harness.record import Tensors
from .shared.kv_blocks import BlocksCase, BlocksRecord, offsets_in_page
from .shared.layouts import shifted


class KvExportRecord(BlocksRecord):
    op = "kv_export"

    def spec(self, case: BlocksCase) -> KvExportSpec:
        return KvExportSpec(case.layout)

    def bind(
        self, kernel: KvExportKernel, case: BlocksCase, inputs: Tensors, buffers: Buffers
    ) -> Bound:
        pages = buffers.input("pages", inputs["pages"], rows=True, first=case.first)
        blocks, like = shifted(inputs["blocks"], case.first), inputs["token_major"]
        out = buffers.output("token_major", like.shape, like.dtype)
        return kernel.bind(pages, buffers.input("blocks", blocks), out)

    def expected(self, case: BlocksCase, inputs: Tensors) -> dict[str, Expected]:
        token_major = inputs["pages"][inputs["blocks"]][:, offsets_in_page(case.layout)]
        token_major[inputs["blocks"] < 0] = 0
        return {"token_major": Expected(token_major)}


RECORD = KvExportRecord()
