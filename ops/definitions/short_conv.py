from collections.abc import Iterator
from itertools import product
from typing import Annotated

import torch
from torch import Tensor

from ...reference.ops.short_conv import ShortConvSpec, short_conv
from ..op import Arguments, Bound, Implementation, Op, Reads, Updates, Writes
from ..small_cases import random

__all__ = ["ShortConvKernel", "ShortConvSpec"]

_BY_TOKEN = Reads("tokens channels", strided=True)


class ShortConvKernel(Implementation):
    spec: ShortConvSpec

    def bind(
        self,
        x: Annotated[Tensor, _BY_TOKEN],
        in_gate: Annotated[Tensor | None, _BY_TOKEN],
        out_gate: Annotated[Tensor | None, _BY_TOKEN],
        weight: Annotated[Tensor, Reads("taps channels", torch.float32)],
        bias: Annotated[Tensor | None, Reads("channels", torch.float32)],
        states: Annotated[Tensor, Updates("pool history channels", torch.float32, strided=True)],
        loads: Annotated[Tensor, Reads("seqs", torch.int32, strided=True, into="states")],
        saves: Annotated[Tensor, Reads("tokens", torch.int64, into="states")],
        query_lens: Annotated[Tensor, Reads("seqs", torch.int32)],
        out: Annotated[Tensor, Writes("tokens channels", strided=True)],
    ) -> Bound:
        rest = weight, bias, states, loads, saves, query_lens, self.spec.silu
        return lambda: out.copy_(short_conv(x, in_gate, out_gate, *rest))


class ShortConvOp(Op):
    reference = ShortConvKernel

    def small_case(
        self, kernel: ShortConvKernel, spec: ShortConvSpec, device: torch.device
    ) -> Iterator[Arguments]:
        """A decode in its own slot, and a prefill from nothing that leaves a snapshot midway."""
        saves = torch.tensor([1, -1, 3, *[-1] * spec.taps, 0], device=device)
        x, in_gate, out_gate = 4 * random(spec.dtype, device, 3, len(saves), spec.channels)
        biases = None, 4 * random(torch.float32, device, spec.channels)
        for gated, bias in product((True, False), biases):
            yield {
                "x": x,
                "in_gate": in_gate if gated else None,
                "out_gate": out_gate if gated else None,
                "weight": 4 * random(torch.float32, device, spec.taps, spec.channels),
                "bias": bias,
                "states": 4 * random(torch.float32, device, 4, spec.history, spec.channels),
                "loads": saves.new_tensor([1, -1], dtype=torch.int32),
                "saves": saves,
                "query_lens": saves.new_tensor([1, len(saves) - 1], dtype=torch.int32),
            }
