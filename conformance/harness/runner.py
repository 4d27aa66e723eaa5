"""Holds a kernel to its op's record."""

import contextlib
import ctypes
import faulthandler
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import torch

from ...accelerated.cuda.capture import Capturer, CudaCapturer
from ...accelerated.native import build, library
from ...accelerated.triton.kernels import INTERPRETER, interpreting
from ...ops.catalog import CPU, as_seen_by, describe
from ...registry import Device, Kernel, resolve, warn_once, why_unavailable
from ...registry.threads import forced_threads
from ..records import RECORDS
from .budget import Expected, judge, same_bits
from .buffers import GUARD_BYTES, Buffers, NoRoom
from .record import Case, Tensors

_SEVERAL_THREADS = 3  # divides few task counts evenly
_STDERR = 2  # sys.stderr may have been replaced by something with no descriptor

#: The flag that gives a case's inputs again, and its value; None if the case's seed gives them.
Source = tuple[str, str] | None
Status = Literal["passed", "failed", "refused", "unavailable"]


@dataclass(frozen=True)
class Result:
    kernel: Kernel
    case: Case
    status: Status
    reason: str = ""
    #: The largest share of its error budget that any row took.
    used: float = 0.0
    source: Source = None

    @property
    def command(self) -> str:
        return _command(self.kernel, self.case, self.source)

    def __str__(self) -> str:
        if self.status == "failed":
            return f"{self.kernel.id} failed: {self.reason}\n  repeat with: {self.command}"
        return f"{self.kernel.id} {self.status} {self.case.id} {self.reason}".rstrip()


def _command(kernel: Kernel, case: Case, source: Source) -> str:
    return shlex.join(("verikern", "conform", kernel.id, *(source or ("--case", case.id))))


class _Fault(Exception):
    """The kernel broke its contract."""


class InvalidCase(ValueError):
    """The case describes no call that its op has an answer to."""


class Question:
    """A case's inputs and the oracle's answer, made when first needed and shared by kernels."""

    def __init__(
        self, op: str, case: Case, inputs: Tensors | None = None, source: Source = None
    ) -> None:
        self.record, self.case, self._given, self.source = RECORDS[op], case, inputs, source
        with self._valid():
            self.spec = self.record.spec(case)

    @cached_property
    def inputs(self) -> Tensors:
        with self._valid():
            inputs = self._given or self.record.inputs(self.case, self.case.generator())
            self.record.validate(self.case, inputs)
            return inputs

    @cached_property
    def expected(self) -> Mapping[str, Expected]:
        inputs = self.inputs
        with self._valid():
            return self.record.expected(self.case, inputs)

    def judge(self, outputs: Tensors) -> tuple[float, str]:
        """The largest share of its budget that any row takes, and what is wrong, if anything."""
        expected = self.record.at_near_ties(self.case, self.inputs, outputs, self.expected)
        return judge(expected, outputs)

    @contextlib.contextmanager
    def _valid(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, RuntimeError, LookupError, ArithmeticError, TypeError) as error:
            text = f"{self.case.id} is not a valid call of {self.record.op}: {error!r}"
            raise InvalidCase(text) from error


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


def check(kernel: Kernel, case: Case, guard_bytes: int = GUARD_BYTES) -> Result:
    """Runs one case. Without guards, a sanitizer's own lie right against each tensor."""
    return ask(kernel, Question(kernel.op, case), guard_bytes)


def name_crashes() -> None:
    """From now on, a fatal signal prints the stack, where `ask` has put the kernel and the case."""
    if not faulthandler.is_enabled():
        faulthandler.enable(_STDERR)


def ask(kernel: Kernel, question: Question, guard_bytes: int = GUARD_BYTES) -> Result:
    def frame() -> Result:
        return replace(_ask(kernel, question, guard_bytes), source=question.source)

    # No Python runs after a fatal signal, and faulthandler prints only the names of the frames.
    command = _command(kernel, question.case, question.source)
    name = f"the check of {kernel.id}; repeat with: {command}"
    frame.__code__ = frame.__code__.replace(co_name=name)
    return frame()


def _ask(kernel: Kernel, question: Question, guard_bytes: int) -> Result:
    case = question.case
    if why := why_not_here(kernel):
        return Result(kernel, case, "unavailable", why)
    for loser in resolve([kernel], question.spec, _described(kernel)).losers:
        return Result(kernel, case, "refused", "; ".join(r.text for r in loser.reasons))
    trial, used = _Trial(kernel, question, device_for(kernel), guard_bytes), 0.0
    inputs, _ = question.inputs, question.expected  # an invalid case never reaches a kernel
    try:
        outputs = trial.run(inputs, _SEVERAL_THREADS)
        used, problem = question.judge(outputs)
        if kernel.invariant and not problem:
            trial.check_invariance(inputs, outputs)
        if not problem and (capturer := capturer_for(kernel)):
            trial.check_replay(inputs, capturer)
    except _Fault as fault:
        problem = str(fault)
    except NoRoom as error:
        warn_once(f"{kernel.op} is untried at {case.id}: {error}")
        return Result(kernel, case, "unavailable", str(error))
    result = Result(kernel, case, "failed" if problem else "passed", problem, used)
    if problem:
        _require_working(trial.device, replace(result, source=question.source))
    return result


def capturer_for(kernel: Kernel) -> Capturer | None:
    """For the kernels whose bound calls promise to be safe in a CUDA graph."""
    device = device_for(kernel)
    promises = (
        kernel.backend in ("cuda", "triton") and RECORDS[kernel.op].definition.method == "bind"
    )
    compiled = device.type == "cuda" and not emulated(kernel)
    return CudaCapturer(device) if promises and compiled else None


def emulated(kernel: Kernel) -> bool:
    """Whether a run of it here is in Triton's interpreter, which also takes a GPU's tensors."""
    return kernel.name == INTERPRETER or (kernel.backend == "triton" and interpreting())


def _require_working(device: torch.device, failure: Result) -> None:
    """After a stray access a GPU fails every call, and so would every later case."""
    try:
        torch.get_device_module(device).synchronize(device)
    except RuntimeError:
        raise OSError(f"the GPU can run nothing more in this process, after {failure}") from None


@dataclass(frozen=True)
class _Trial:
    kernel: Kernel
    question: Question
    device: torch.device
    guard_bytes: int

    def run(self, inputs: Tensors, threads: int, capturer: Capturer | None = None) -> Tensors:
        record, case = self.question.record, self.question.case
        buffers = Buffers(self.device, case.strided, self.guard_bytes, case.spread)
        try:
            with forced_threads(threads), _poisoned_scratch():
                instance = self.kernel.factory(self.question.spec, self.device)
                call = record.bind(instance, case, inputs, buffers)
                buffers.fill()
                call()
                if capturer:
                    buffers.poison()  # so that only the replay can give the right result
                    replay = capturer.record(call)
                    buffers.fill()
                    replay()
            outputs = buffers.outputs()  # a GPU reports its errors only when it is waited for
        except NoRoom:
            raise
        except Exception as error:  # the kernel declared that it takes this call
            raise _Fault(f"it raised {error!r}") from error
        if damage := "; ".join(buffers.damage()):
            raise _Fault(damage)
        return outputs

    def check_replay(self, inputs: Tensors, capturer: Capturer) -> None:
        try:
            problem = self.question.judge(self.run(inputs, _SEVERAL_THREADS, capturer))[1]
        except _Fault as fault:
            problem = str(fault)
        if problem:
            raise _Fault(f"as a captured graph, {problem}")

    def check_invariance(self, inputs: Tensors, outputs: Tensors) -> None:
        alone = self.run(inputs, 1)
        _require_same(alone, outputs, slice(None), f"between 1 and {_SEVERAL_THREADS} threads")
        for part, rows in self.question.record.parts(self.question.case, inputs):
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
    if (dll := library.installed(build.CPU).dll) is None:
        yield
        return
    dll.vk_poison_scratch(ctypes.c_int64(True))
    try:
        yield
    finally:
        dll.vk_poison_scratch(ctypes.c_int64(False))
