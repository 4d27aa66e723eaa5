"""Copying blocks within a cache: exact."""

from ..harness.budget import Expected
from ..harness.record import Tensors
from .shared.kv_blocks import BlocksCase, BlocksRecord


class KvCopyRecord(BlocksRecord):
    op = "kv_copy"

    def expected(self, case: BlocksCase, inputs: Tensors) -> dict[str, Expected]:
        pages = inputs["pages"].clone()
        for source, target in zip(
            inputs["sources"].tolist(), inputs["targets"].tolist(), strict=True
        ):
            if source >= 0 and target >= 0:
                pages[target] = inputs["pages"][source]
        return {"pages": Expected(pages)}


RECORD = KvCopyRecord()
