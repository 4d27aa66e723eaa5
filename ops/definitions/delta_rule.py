from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Annotated

import torch
from torch import Tensor

from ...reference.ops.delta_rule import DeltaRuleSpec, delta_rule
from ..op import Arguments, Bound, Implementation, Op, Reads, Updates, Writes
from ..small_cases import random, two_runs

__all__ = ["DeltaRuleKernel", "DeltaRuleSpec"]

_Keys = Annotated[Tensor, Reads("tokens key_heads key_dim", strided=True)]
_Values = Annotated[Tensor, Reads("tokens value_heads value_dim", strided=True)]
_Gates = Annotated[Tensor, Reads("tokens value_heads", strided=True)]
_ByHead = Annotated[Tensor, Reads("value_heads", torch.float32)]


class DeltaRuleKernel(Implementation):
    spec: DeltaRuleSpec

    def bind(
        self,
        query: _Keys,
        key: _Keys,
        value: _Values,
        a: _Gates,
        b: _Gates,
        z: _Values,
        a_log: _ByHead,
        dt_bias: _ByHead,
        weight: Annotated[Tensor, Reads("value_dim", torch.float32)],
        states: Annotated[
            Tensor, Updates("pool value_heads key_dim value_dim", torch.float32, strided=True)
        ],
        loads: Annotated[Tensor, Reads("seqs", torch.int32, strided=True, into="states")],
        saves: Annotated[Tensor, Reads("tokens", torch.int64, into="states")],
        query_lens: Annotated[Tensor, Reads("seqs", torch.int32)],
        out: Annotated[Tensor, Writes("tokens value_heads value_dim", strided=True)],
    ) -> Bound:
        rest = a_log, dt_bias, weight, states, loads, saves, query_lens, self.spec.eps
        return lambda: out.copy_(delta_rule(query, key, value, a, b, z, *rest))


class DeltaRuleOp(Op):
    reference = DeltaRuleKernel

    def stand_ins(self, spec: DeltaRuleSpec) -> list[DeltaRuleSpec]:
        return [replace(spec, key_heads=2, value_heads=4)]

    def small_case(
        self, kernel: DeltaRuleKernel, spec: DeltaRuleSpec, device: torch.device
    ) -> Iterator[Arguments]:
        runs = two_runs(device, spec.value_heads, spec.key_dim, spec.value_dim)
        pair = partial(random, spec.dtype, device, 2, len(runs["saves"]))
        single = partial(random, torch.float32, device)
        query, key = pair(spec.key_heads, spec.key_dim)
        value, z = 4 * pair(spec.value_heads, spec.value_dim)
        a, b = 4 * pair(spec.value_heads)
        a_log, dt_bias = 4 * single(2, spec.value_heads) - 1
        yield {
            "query": query,
            "key": key,
            "value": value,
            "a": a,
            "b": b,
            "z": z,
            "a_log": a_log,
            "dt_bias": dt_bias,
            "weight": 1 + single(spec.value_dim),
            **runs,
        }
