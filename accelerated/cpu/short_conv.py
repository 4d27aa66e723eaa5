"""The short convolution."""

from torch import Tensor

from ...reference.ops.short_conv import ShortConvSpec
from ..tensors import check_short_conv
from .call import Call, Native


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
            **{f"{name}_stride": 0 if t is None else t.stride(0) for name, t in by_token.items()},
            weight=weight,
            bias=bias,
            states=states,
            loads=loads,
            saves=saves,
            query_lens=query_lens,
            tokens=len(x),
            seqs=len(loads),
            slots=len(states),
            state_stride=states.stride(0),
            load_stride=loads.stride(0),
            **vars(self.spec),
        )
