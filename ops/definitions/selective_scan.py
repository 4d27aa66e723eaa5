from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Annotated

import torch
from torch import Tensor

from ...reference.ops.selective_scan import SelectiveScanSpec, selective_scan
from ..op import Arguments, Bound, Implementation, Op, Reads, Updates, Writes
from ..small_cases import random, two_runs

__all__ = ["SelectiveScanKernel", "SelectiveScanSpec"]

_Features = Annotated[Tensor, Reads("tokens heads head_dim", strided=True)]
_ByGroup = Annotated[Tensor, Reads("tokens groups state_dim", strided=True)]
_ByHead = Annotated[Tensor, Reads("heads", torch.float32)]


class SelectiveScanKernel(Implementation):
    spec: SelectiveScanSpec

    def bind(
        self,
        x: _Features,
        b: _ByGroup,
        c: _ByGroup,
        dt: Annotated[Tensor, Reads("tokens heads", strided=True)],
        z: _Features,
        a_log: _ByHead,
        dt_bias: _ByHead,
        d: _ByHead,
        weight: Annotated[Tensor, Reads("heads head_dim", torch.float32)],
        states: Annotated[
            Tensor, Updates("pool heads state_dim head_dim", torch.float32, strided=True)
        ],
        loads: Annotated[Tensor, Reads("seqs", torch.int32, strided=True, into="states")],
        saves: Annotated[Tensor, Reads("tokens", torch.int64, into="states")],
        query_lens: Annotated[Tensor, Reads("seqs", torch.int32)],
        out: Annotated[Tensor, Writes("tokens heads head_dim", strided=True)],
    ) -> Bound:
        tensors = x, b, c, dt, z, a_log, dt_bias, d, weight, states, loads, saves, query_lens
        return lambda: out.copy_(selective_scan(*tensors, self.spec.eps, self.spec.step_limits))


class SelectiveScanOp(Op):
    reference = SelectiveScanKernel

    def stand_ins(self, spec: SelectiveScanSpec) -> list[SelectiveScanSpec]:
        return [replace(spec, heads=4, groups=2)]

    def small_case(
        self, kernel: SelectiveScanKernel, spec: SelectiveScanSpec, device: torch.device
    ) -> Iterator[Arguments]:
        runs = two_runs(device, spec.heads, spec.state_dim, spec.head_dim)
        tokens, single = len(runs["saves"]), partial(random, torch.float32, device)
        x, z = 4 * random(spec.dtype, device, 2, tokens, spec.heads, spec.head_dim)
        b, c = random(spec.dtype, device, 2, tokens, spec.groups, spec.state_dim)
        a_log, dt_bias, d = 4 * single(3, spec.heads) - 1
        yield {
            "x": x,
            "b": b,
            "c": c,
            "dt": 4 * random(spec.dtype, device, tokens, spec.heads),
            "z": z,
            "a_log": a_log,
            "dt_bias": dt_bias,
            "d": d,
            "weight": 1 + single(spec.heads, spec.head_dim),
            **runs,
        }
