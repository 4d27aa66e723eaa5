"""The gated delta rule."""

from torch import Tensor

from ...reference.ops.delta_rule import DeltaRuleSpec
from ..tensors import check_delta_rule
from .call import Call, Native
from .recurrent import run_fields


class DeltaRule(Native):
    spec: DeltaRuleSpec

    def bind(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        a: Tensor,
        b: Tensor,
        z: Tensor,
        a_log: Tensor,
        dt_bias: Tensor,
        weight: Tensor,
        states: Tensor,
        loads: Tensor,
        saves: Tensor,
        query_lens: Tensor,
        out: Tensor,
    ) -> Call:
        by_token = {"query": query, "key": key, "value": value, "a": a, "b": b, "z": z, "out": out}
        indices = loads, saves, query_lens
        check_delta_rule(self.spec, by_token, a_log, dt_bias, weight, states, *indices)
        return self.call(
            "DeltaRuleArgs",
            **by_token,
            a_log=a_log,
            dt_bias=dt_bias,
            weight=weight,
            tokens=len(query),
            **run_fields(states, loads, saves, query_lens),
            **vars(self.spec),
        )
