"""Judges each call, and keeps the worst errors and the first fault."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch

from ...ops.catalog import CPU
from ...ops.op import Bound
from ...registry import warn_once
from ..harness.budget import judge
from ..harness.record import Tensors
from ..records import RECORDS
from .calls import Call
from .files import save
from .report import Fault, Report, Site


class Shadow:
    """A fault is logged and saved, and the model runs on: nothing here changes its output."""

    def __init__(self) -> None:
        #: Until then the model is loading, and only the conversion of its weights is checked.
        self.started = False
        self.step = 0
        self._calls = 0
        self._worst: dict[Site, float] = {}
        self._fault: Fault | None = None

    def report(self) -> Report:
        return Report(self._calls, dict(self._worst), self._fault)

    def check(self, site: Site, bound: Bound, describe: Callable[[], Call]) -> None:
        """Runs a kernel's call, once."""
        with CPU:
            call = describe()
        try:
            bound()
        except Exception as error:
            self._note(site, call, {}, math.inf, f"it raised {error!r}")
            raise
        with CPU, torch.autocast("cpu", enabled=False):
            record, outputs = RECORDS[site.op], call.outputs()
            expected = record.expected(call.case, call.inputs)
            expected = record.at_near_ties(call.case, call.inputs, outputs, expected)
            used, problem = judge(expected, outputs)
            if damage := call.damage():
                used, problem = math.inf, damage
            self._note(site, call, outputs, used, problem or _not_finite(site.op, outputs))

    def _note(self, site: Site, call: Call, outputs: Tensors, used: float, problem: str) -> None:
        self._calls += 1
        self._worst[site] = max(used, self._worst.get(site, 0.0))
        if not problem or self._fault:
            return
        fault = Fault(self.step, site, problem)
        try:
            self._fault = replace(fault, file=save(fault, call, outputs))
        except OSError as error:
            self._fault = replace(fault, problem=f"{problem}; the call could not be saved: {error}")
        warn_once(f"Shadow mode found a fault at {self._fault}")


def _not_finite(op: str, outputs: Tensors) -> str:
    """For outputs that agree with the oracle. A logprob is the one thing that may be infinite."""
    for name, output in outputs.items():
        if (output.isnan() if op == "sample" else ~output.isfinite()).any():
            kind = "NaN" if output.isnan().any() else "infinity"
            return (
                f"{name} has {kind}, as has the oracle's: the cause is in the inputs or the dtype"
            )
    return ""
