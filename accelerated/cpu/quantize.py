import torch
from torch import Tensor

from ...reference.ops.quantize import CANDIDATES, CONVERSIONS, QuantizeSpec
from ..native.abi import CONSTANTS
from ..tensors import dense, rows
from .call import Call, Native

_CODES = {"int8": "kInt8", "fp8": "kE4M3", "mxfp4": "kMxfp4", "int4": "kInt4"}


class Quantize(Native):
    spec: QuantizeSpec

    def bind(self, weight: Tensor, codes: Tensor, scales: Tensor) -> Call:
        format, factors = CONVERSIONS[self.spec.quantization], CANDIDATES[self.spec.quantization]
        height, width = weight.shape
        dtype = weight.dtype if weight.dtype in (torch.bfloat16, torch.float16) else torch.float32
        padded = factors + factors[:1] * (CONSTANTS["kMostCandidates"] - len(factors))
        return self.call(
            "QuantizeArgs",
            weight=rows("weight", weight, dtype, height, width),
            candidates=torch.tensor(padded, dtype=torch.float32, device="cpu"),
            codes=dense("codes", codes, torch.uint8, height, format.code_bytes(width)),
            scales=dense("scales", scales, format.scale_dtype, height, format.groups(width)),
            rows=height,
            in_features=width,
            candidate_count=len(factors),
            code=CONSTANTS[_CODES[self.spec.quantization]],
            dtype=dtype,
        )
