"""The short convolution."""

from torch import Tensor

from ...reference.ops.short_conv import ShortConvSpec
from ..tensors import check_short_conv
from .call import Call, Native
from .recurrent import run_fields


class ShortConv(Native):
    spec: ShortConvSpec

    def bind(
        self,
        x: Tensor,
        in_gate: Tensor | None,
        out_gate: Tensor | None,
        weight: Tensor,
        bias: Tensor | None,
        states: Tensor,
        loads: Tensor,
        saves: Tensor,
        query_lens: Tensor,
        out: Tensor,
    ) -> Call:
        by_token = {"x": x, "in_gate": in_gate, "out_gate": out_gate, "out": out}
        check_short_conv(self.spec, by_token, weight, bias, states, loads, saves, query_lens)
        return self.call(
            "ShortConvArgs",
            **by_token,
            weight=weight,
            bias=bias,
            tokens=len(x),
            **run_fields(states, loads, saves, query_lens),
            **vars(self.spec),
        )
