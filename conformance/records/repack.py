"""Repacking GGUF's codes. It only moves bits, so the result must be exact."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ...ops.op import Arguments
from ...reference.formats.weight_codes import INT4, INT5, INT6
from ...reference.ops.repack import BLOCK_LAYOUTS, Field, RepackSpec
from ..harness import real_sizes as real
from ..harness.budget import Expected
from ..harness.record import Case, Record, Tensors


@dataclass(frozen=True)
class RepackCase(Case):
    type: str
    count: int


class RepackRecord(Record[RepackCase]):
    op = "repack"
    per_token = ("blocks",)

    def cases(self) -> Iterator[RepackCase]:
        yield from (RepackCase(type, 700, strided=True) for type in BLOCK_LAYOUTS)
        yield from (RepackCase("Q6_K", count) for count in (0, 1))

    def large_cases(self) -> dict[str, RepackCase]:
        return {"blocks": RepackCase("Q4_0", real.VOCABULARY)}

    def spec(self, case: RepackCase) -> RepackSpec:
        return RepackSpec(case.type)

    def case_of(self, spec: RepackSpec, call: Arguments) -> RepackCase:
        return RepackCase(spec.type, len(call["blocks"]))

    def inputs(self, case: RepackCase, rng: torch.Generator) -> Tensors:
        shape = case.count, self.spec(case).block_bytes
        return {"blocks": torch.randint(256, shape, generator=rng, dtype=torch.uint8)}

    def expected(self, case: RepackCase, inputs: Tensors) -> dict[str, Expected]:
        layout = BLOCK_LAYOUTS[case.type]

        def bits_of(field: Field) -> Tensor:
            """Each code's own byte and shift."""
            code, in_byte = torch.arange(layout.codes), 8 // field.bits
            byte = field.first_byte + code // (field.run * in_byte) * field.run + code % field.run
            shift = (code // field.run % in_byte * field.bits).byte()
            return inputs["blocks"][:, byte] >> shift & (1 << field.bits) - 1

        codes = bits_of(layout.nibbles) | (bits_of(layout.high) << 4 if layout.high.bits else 0)
        return {"codes": Expected((INT4, INT5, INT6)[layout.high.bits].pack(codes))}


RECORD = RepackRecord()
