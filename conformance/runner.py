"""Holds a kernel to its op's record."""

import contextlib
import ctypes
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch

from ..accelerated.cpu import library
from ..ops.catalog import CPU, as_seen_by, describe
from ..registry import Device, Kernel, resolve, why_unavailable
from ..registry.threads import forced_threads
from .budget import same_bits
from .buffers import GUARD_BYTES, Buffers
from .record import Case, Record, Tensors
from .records import RECORDS

_SEVERAL_THREADS = 3  # divides few task counts evenly

Status = Literal["passed", "failed", "refused", "unavailable"]


@dataclass(frozen=True)
class Result:
    kernel: Kernel
    case: Case
    status: Status
    reason: str = ""
    #: The largest share of its error budget that any row took.
    used: float = 0.0

    @property
    def command(self) -> str:
        return f"python -m verikern.conformance {self.kernel.id} --case {self.case.id}"

    def __str__(self) -> str:
        if self.status == "failed":
            return f"{self.kernel.id} failed: {self.reason}\n  repeat with: {self.command}"
        return f"{self.kernel.id} {self.status} {self.case.id} {self.reason}".rstrip()


class _Fault(Exception):
    """The kernel broke its contract."""


def device_for(kernel: Kernel) -> torch.device:
    """The kernel's own type of device if this host has one, and otherwise the CPU."""
    if kernel.device_type and torch.get_device_module(kernel.device_type).is_available():
        return torch.device(kernel.device_type)
    return CPU


def why_not_here(kernel: Kernel) -> str:
    """The registry's reasons that this host cannot run the kernel; empty if it can."""
    return "; ".join(why_unavailable(kernel, _described(kernel)))


def _described(kernel: Kernel) -> Device:
    return as_seen_by(kernel.backend, describe(device_for(kernel)))


def check_kernel(kernel: Kernel, guard_bytes: int = GUARD_BYTES) -> Iterator[Result]:
    return (check(kernel, case, guard_bytes) for case in RECORDS[kernel.op].cases())


def check(kernel: Kernel, case: Case, guard_bytes: int = GUARD_BYTES) -> Result:
    """Runs one case. Without guards, a sanitizer's own lie right against each tensor."""
    if why := why_not_here(kernel):
        return Result(kernel, case, "unavailable", why)
    record, device = RECORDS[kernel.op], device_for(kernel)
    for loser in resolve([kernel], record.spec(case), _described(kernel)).losers:
        return Result(kernel, case, "refused", "; ".join(r.text for r in loser.reasons))
    trial = _Trial(kernel, record, case, device, guard_bytes)
    inputs = record.inputs(case, case.generator())
    try:
        outputs = trial.run(inputs, _SEVERAL_THREADS)
        used = trial.judge(inputs, outputs)
        if kernel.invariant:
            trial.check_invariance(inputs, outputs)
    except _Fault as fault:
        return Result(kernel, case, "failed", str(fault))
    return Result(kernel, case, "passed", used=used)


@dataclass(frozen=True)
class _Trial:
    kernel: Kernel
    record: Record[Any]
    case: Case
    device: torch.device
    guard_bytes: int

    def run(self, inputs: Tensors, threads: int) -> Tensors:
        buffers = Buffers(self.device, self.case.strided, self.guard_bytes)
        try:
            with forced_threads(threads), _poisoned_scratch():
                instance = self.kernel.factory(self.record.spec(self.case), self.device)
                call = self.record.bind(instance, self.case, inputs, buffers)
                buffers.fill()
                call()
        except Exception as error:  # the kernel declared that it takes this call
            raise _Fault(f"it raised {error!r}") from error
        outputs = buffers.outputs()
        if damage := "; ".join(buffers.damage()):
            raise _Fault(damage)
        return outputs

    def judge(self, inputs: Tensors, outputs: Tensors) -> float:
        expected, worst = self.record.expected(self.case, inputs), 0.0
        for name, actual in outputs.items():
            used = expected[name].used(actual)
            if len(wrong := (~(used <= 1)).nonzero()):
                share = float(used[tuple(wrong[0])])
                how = "is wrong" if share == torch.inf else f"is {share:.3g}x over its error budget"
                raise _Fault(
                    f"row {wrong[0].tolist()} of {name} {how} ({len(wrong)} of {used.numel()} rows)"
                )
            worst = max(worst, float(used.max()) if used.numel() else 0.0)
        return worst

    def check_invariance(self, inputs: Tensors, outputs: Tensors) -> None:
        alone = self.run(inputs, 1)
        _require_same(alone, outputs, slice(None), f"between 1 and {_SEVERAL_THREADS} threads")
        for part, rows in self.record.parts(self.case, inputs):
            when = f"when rows {rows.start}:{rows.stop} are run apart from the batch"
            _require_same(self.run(part, _SEVERAL_THREADS), outputs, rows, when)


def _require_same(part: Tensors, whole: Tensors, rows: slice, when: str) -> None:
    for name, actual in part.items():
        expected = whole[name][rows]
        # A NaN's sign and payload follow the order of an instruction's operands, and mean nothing.
        if not (same_bits(actual, expected) | (actual.isnan() & expected.isnan())).all():
            raise _Fault(f"it is declared invariant, but {name} differs {when}")


@contextlib.contextmanager
def _poisoned_scratch() -> Iterator[None]:
    if (dll := library.installed().dll) is None:
        yield
        return
    dll.vk_poison_scratch(ctypes.c_int64(True))
    try:
        yield
    finally:
        dll.vk_poison_scratch(ctypes.c_int64(False))
