"""Mamba-2's scan."""

from torch import Tensor

from ...reference.ops.selective_scan import SelectiveScanSpec
from ..tensors import check_selective_scan
from .call import Call, Native
from .recurrent import run_fields


class SelectiveScan(Native):
    spec: SelectiveScanSpec

    def bind(
        self,
        x: Tensor,
        b: Tensor,
        c: Tensor,
        dt: Tensor,
        z: Tensor,
        a_log: Tensor,
        dt_bias: Tensor,
        d: Tensor,
        weight: Tensor,
        states: Tensor,
        loads: Tensor,
        saves: Tensor,
        query_lens: Tensor,
        out: Tensor,
    ) -> Call:
        by_token = {"x": x, "b": b, "c": c, "dt": dt, "z": z, "out": out}
        by_head = {"a_log": a_log, "dt_bias": dt_bias, "d": d}
        check_selective_scan(self.spec, by_token, by_head, weight, states, loads, saves, query_lens)
        return self.call(
            "SelectiveScanArgs",
            **by_token,
            **by_head,
            weight=weight,
            tokens=len(x),
            **run_fields(states, loads, saves, query_lens),
            **vars(self.spec) | {"max_step": self.spec.step_limits[1]},
        )
