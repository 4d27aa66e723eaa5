"""The ops that change each element on its own, in place."""

import torch
from torch import Tensor

from ...reference.ops.add import AddSpec
from ...reference.ops.gate import GateSpec
from ...reference.ops.reweight import ReweightSpec
from ...reference.ops.softcap import SoftcapSpec
from ..tensors import check_add, check_reweight, rows
from .call import Call, Native

_CPU = torch.device("cpu")


class Gate(Native):
    spec: GateSpec

    def bind(self, x: Tensor, gate: Tensor) -> Call:
        spec, tokens = self.spec, len(x)
        return self.call(
            "GateArgs",
            x=rows("x", x, spec.dtype, tokens, spec.width),
            gate=rows("gate", gate, spec.dtype, tokens, spec.width),
            tokens=tokens,
            **vars(spec),
        )


class Add(Native):
    spec: AddSpec

    def bind(
        self,
        x: Tensor,
        total: Tensor,
        out: Tensor | None = None,
        scale: float = 1.0,
        gain: float = 1.0,
    ) -> Call:
        check_add(self.spec, x, total, out, _CPU)
        return self.call(
            "AddArgs",
            x=x,
            total=total,
            out=out,
            tokens=len(x),
            total_dtype=total.dtype,
            scale=scale,
            gain=gain,
            **vars(self.spec),
        )


class Softcap(Native):
    spec: SoftcapSpec

    def bind(self, x: Tensor, cap: float) -> Call:
        rows("x", x, torch.float32, len(x), self.spec.width)
        return self.call("SoftcapArgs", x=x, rows=len(x), width=self.spec.width, cap=cap)


class Reweight(Native):
    spec: ReweightSpec

    def bind(self, ids: Tensor, weights: Tensor, gains: Tensor) -> Call:
        check_reweight(self.spec.experts, ids, weights, gains, _CPU)
        tensors = {"ids": ids, "weights": weights, "gains": gains}
        return self.call("ReweightArgs", **tensors, choices=ids.numel(), experts=len(gains))
