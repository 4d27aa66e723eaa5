"""RoPE.

Budget: an output is the sum of two products. Each product and the sum may be rounded to fp32, and
the result is rounded to the dtype. An affine adds two more fp32 roundings, and its gain multiplies
the error before it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch

from ...ops.definitions import RopeKernel
from ...ops.op import Arguments, Bound
from ...reference.ops.rope import RopeSpec
from ..harness import real_sizes as real
from ..harness.budget import U32, Expected, rounded_once
from ..harness.buffers import Buffers
from ..harness.record import Case, Record, Tensors
from .shared.values import DTYPES, EACH_DTYPE, LANES, activations, around, mask_of

_TABLE_ROWS = 50


@dataclass(frozen=True)
class RopeCase(Case):
    dtype: torch.dtype
    tokens: int
    heads: int
    head_dim: int
    extreme: bool = False
    affine: bool = False
    #: Its positions, and the rows of the table that have contents, start here.
    first_position: int | None = None


class RopeRecord(Record[RopeCase]):
    op = "rope"
    formats = EACH_DTYPE
    per_token = ("x", "positions")

    def cases(self) -> Iterator[RopeCase]:
        for dtype in DTYPES:
            case = partial(RopeCase, dtype)
            for tokens in (0, 1, 37):  # the last is enough to be shared between threads
                yield case(tokens, 8, 64)
            for half in (*around(*LANES), 40, 64):
                yield case(4, 3, 2 * half, strided=True)
            yield case(12, 1, 80, extreme=True)
            for head_dim in (2, 34, 64):
                yield case(5, 3, head_dim, affine=True, strided=True)

    def large_cases(self) -> dict[str, RopeCase]:
        case = partial(RopeCase, torch.bfloat16)
        return {
            "tokens": case(real.TOKENS, 1, 16),
            "heads": case(3, 2 * real.HEADS, 64, affine=True),
            "head size": case(3, 2, real.HEAD_DIM),
        }

    def far_cases(self) -> dict[str, RopeCase]:
        case = partial(RopeCase, torch.bfloat16, 5, 2, 128)
        return {
            "position": case(first_position=real.CONTEXT),
            "table offset": case(first_position=real.POSITION),
            "row offset": case(spread=True),
        }

    def spec(self, case: RopeCase) -> RopeSpec:
        return RopeSpec(case.head_dim, case.dtype)

    def inputs(self, case: RopeCase, rng: torch.Generator) -> Tensors:
        shape = case.tokens, case.heads, case.head_dim
        positions = torch.randint(_TABLE_ROWS, (case.tokens,), generator=rng, dtype=torch.int32)
        positions[:1], positions[-1:] = 0, _TABLE_ROWS - 1
        angles = torch.rand(_TABLE_ROWS, case.head_dim // 2, generator=rng) * 2 * torch.pi
        inputs = {
            "x": activations(rng, case.dtype, *shape, extreme=case.extreme),
            "positions": positions,
            # Not of unit length, as under YaRN.
            "table": torch.cat([angles.cos(), angles.sin()], dim=1) * 1.1,
        }
        if case.affine:
            inputs["affine"] = 2 * torch.randn(2, *shape[1:], generator=rng)
        return inputs

    def bind(self, kernel: RopeKernel, case: RopeCase, inputs: Tensors, buffers: Buffers) -> Bound:
        first = case.first_position or 0
        positions = buffers.input("positions", inputs["positions"] + first)
        table = buffers.input("table", inputs["table"], first=first)
        return self.bind_with(kernel, case, inputs, buffers, positions=positions, table=table)

    def case_of(self, spec: RopeSpec, call: Arguments) -> RopeCase:
        tokens, heads, head_dim = call["x"].shape
        return RopeCase(spec.dtype, tokens, heads, head_dim, affine=call["affine"] is not None)

    def narrowed(self, call: Arguments) -> Arguments:
        return {**call, "table": call["table"][: int(call["positions"].max()) + 1]}

    def touched(self, call: Arguments, loaded: Tensors) -> Tensors:
        """The table is not renumbered as a pool is, since a fault may need its position."""
        return {"table": mask_of(len(call["table"]), call["positions"])}

    def expected(self, case: RopeCase, inputs: Tensors) -> dict[str, Expected]:
        x = inputs["x"].double()
        cos, sin = inputs["table"][inputs["positions"], None].double().chunk(2, dim=-1)
        straight = x * torch.cat([cos, cos], dim=-1)
        crossed = x.roll(case.head_dim // 2, dims=-1) * torch.cat([-sin, sin], dim=-1)
        exact = straight + crossed
        error = U32 * (straight.abs() + crossed.abs() + exact.abs())
        if case.affine:
            shift, gain = inputs["affine"].double()
            exact = (exact - shift) * gain
            error = error * gain.abs() + 2 * U32 * exact.abs()
        return {"x": rounded_once(exact, case.dtype, error)}


RECORD = RopeRecord()
