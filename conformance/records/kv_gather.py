"""Reading keys and values back out of a cache, on the cases of the KV write.

Budget: none for an unquantized cache. Otherwise one rounding to the dtype, after two of fp32 (a
scale and its product, or a multiply-add). A rotated key adds the `sum_error` of rotating it back:
its terms' squares add up to at most twice the vector's mean square.
"""

import torch
from torch import Tensor

from ...ops.definitions import KvGatherKernel
from ...ops.op import Bound
from ...reference.formats.kv_codecs import Codec, Rotated
from ...reference.formats.kv_layout import KvLayout
from ..harness.budget import U32, Expected, rounded_once, sum_error
from ..harness.buffers import Buffers
from ..harness.record import Tensors
from .kv_write import KvWriteCase, KvWriteRecord


class KvGatherRecord(KvWriteRecord):
    op = "kv_gather"
    per_token = ("slots",)

    def inputs(self, case: KvWriteCase, rng: torch.Generator) -> Tensors:
        written = super().inputs(case, rng)
        pages, slots = written["pages"], written["slots"]
        case.layout.write(pages, written["key"], written["value"], slots)
        return {"pages": pages, "slots": slots}

    def bind(
        self, kernel: KvGatherKernel, case: KvWriteCase, inputs: Tensors, buffers: Buffers
    ) -> Bound:
        shape = len(inputs["slots"]), case.layout.kv_heads, case.layout.head_dim
        value = buffers.output("value", shape, case.layout.dtype, rows=case.value_is_strided)
        return self.bind_with(kernel, case, inputs, buffers, value=value)

    def expected(self, case: KvWriteCase, inputs: Tensors) -> dict[str, Expected]:
        layout, slots = case.layout, inputs["slots"]
        key, value = layout.read(inputs["pages"], slots)
        key[slots < 0] = value[slots < 0] = 0
        return {
            "key": _rounded(layout, layout.key, key),
            "value": _rounded(layout, layout.value, value),
        }


def _rounded(layout: KvLayout, codec: Codec, exact: Tensor) -> Expected:
    if not layout.format.quantized:
        return Expected(exact)
    error, largest = 2 * U32 * exact.abs(), torch.finfo(layout.dtype).max
    if isinstance(codec, Rotated):
        error += sum_error(layout.head_dim + 1, 2 * exact.square().mean(-1, keepdim=True), exact)
    return rounded_once(exact.clamp(-largest, largest), layout.dtype, error)


RECORD = KvGatherRecord()
