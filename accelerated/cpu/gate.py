from torch import Tensor

from ...reference.ops.gate import GateSpec
from ..tensors import rows
from .call import Call, Native


class Gate(Native):
    spec: GateSpec

    def bind(self, x: Tensor, gate: Tensor) -> Call:
        spec, tokens = self.spec, len(x)
        return self.call(
            "GateArgs",
            x=rows("x", x, spec.dtype, tokens, spec.width),
            gate=rows("gate", gate, spec.dtype, tokens, spec.width),
            tokens=tokens,
            width=spec.width,
            dtype=spec.dtype,
        )
