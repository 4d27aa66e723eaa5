from collections.abc import Iterator
from typing import Annotated

import torch
from torch import Tensor

from ...reference.ops.rope import RopeSpec, rope
from ..op import Arguments, Bound, Implementation, Op, Reads, Updates
from ..small_cases import random

__all__ = ["RopeKernel", "RopeSpec"]

_POSITIONS = 4100, 300, 2, 1, 0


class RopeKernel(Implementation):
    spec: RopeSpec

    def bind(
        self,
        x: Annotated[Tensor, Updates("tokens heads head_dim", strided=True)],
        positions: Annotated[Tensor, Reads("tokens", torch.int32)],
        table: Annotated[Tensor, Reads("context head_dim", torch.float32)],
        affine: Annotated[Tensor | None, Reads("2 heads head_dim", torch.float32)] = None,
    ) -> Bound:
        return lambda: x.copy_(rope(x, positions, table, affine))


class RopeOp(Op):
    reference = RopeKernel

    def small_case(
        self, kernel: RopeKernel, spec: RopeSpec, device: torch.device
    ) -> Iterator[Arguments]:
        x, y = random(spec.dtype, device, 2, len(_POSITIONS), 3, spec.head_dim)
        positions = torch.tensor(_POSITIONS, dtype=torch.int32, device=device)
        table = x.new_zeros(max(_POSITIONS) + 1, spec.head_dim, dtype=torch.float32)
        table[positions] = 4 * random(torch.float32, device, len(x), spec.head_dim)
        affine = 2 * random(torch.float32, device, 2, *x.shape[1:])
        yield {"x": x, "positions": positions, "table": table}
        yield {"x": y, "positions": positions, "table": table, "affine": affine}
