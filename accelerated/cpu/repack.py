import torch
from torch import Tensor

from ...reference.ops.repack import BLOCK_LAYOUTS, RepackSpec
from ..tensors import dense
from .call import Call, Native


class Repack(Native):
    spec: RepackSpec

    def bind(self, blocks: Tensor, codes: Tensor) -> Call:
        spec, layout = self.spec, BLOCK_LAYOUTS[self.spec.type]
        return self.call(
            "RepackArgs",
            blocks=dense("blocks", blocks, torch.uint8, len(blocks), spec.block_bytes),
            codes=dense("codes", codes, torch.uint8, len(blocks), spec.code_bytes),
            count=len(blocks),
            block_bytes=layout.nbytes,
            block_codes=layout.codes,
            nibbles_first=layout.nibbles.first_byte,
            nibbles_run=layout.nibbles.run,
            high_first=layout.high.first_byte,
            high_bits=layout.high.bits,
            high_run=layout.high.run,
        )
