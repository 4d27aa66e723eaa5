from collections.abc import Iterator
from typing import Annotated

import torch
from torch import Tensor

from ...reference.ops.route import RouteSpec, route, route_in_groups
from ..op import Arguments, Bound, Implementation, Op, Reads, Writes
from ..small_cases import TOKENS, random

__all__ = ["RouteKernel", "RouteSpec"]


class RouteKernel(Implementation):
    spec: RouteSpec

    def bind(
        self,
        logits: Annotated[Tensor, Reads("tokens experts", torch.float32)],
        ids: Annotated[Tensor, Writes("tokens top_k", torch.int32)],
        weights: Annotated[Tensor, Writes("tokens top_k", torch.float32)],
        bias: Annotated[Tensor | None, Reads("experts", torch.float32)] = None,
    ) -> Bound:
        """Only a spec with a grouping may have a bias."""
        spec = self.spec

        def call() -> None:
            given = logits, spec.top_k, spec.renormalize
            ids[:], weights[:] = (
                route_in_groups(*given, spec.grouping, bias) if spec.grouping else route(*given)
            )

        return call


class RouteOp(Op):
    reference = RouteKernel

    def small_case(
        self, kernel: RouteKernel, spec: RouteSpec, device: torch.device
    ) -> Iterator[Arguments]:
        logits = 4 * random(torch.float32, device, TOKENS, spec.experts)
        yield {"logits": logits}
        if spec.grouping:
            yield {"logits": logits, "bias": random(torch.float32, device, spec.experts)}
