"""What a kernel declares about itself."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, Protocol

#: Best first. Each backend maps to the tiers below it, which stand in for ops that it lacks.
BACKENDS = {
    "cuda": ("triton", "reference"),
    "triton": ("reference",),
    "amx": ("avx512", "avx2", "portable", "reference"),
    "avx512": ("avx2", "portable", "reference"),
    "avx2": ("portable", "reference"),
    "neon": ("portable", "reference"),
    "portable": ("reference",),
    "reference": (),
}

Evidence = Literal["hardware", "emulated", "compiled only", "failed"]
RECORDED_RUNS = Path(__file__).with_name("runs")


class Spec(Protocol):
    """Describes a call: the op's name, and the attributes that limits refer to."""

    op: ClassVar[str]


@dataclass(frozen=True)
class Limit:
    """A requirement on one attribute of a `Spec`."""

    attribute: str

    def allows(self, value: Any) -> bool:
        raise NotImplementedError

    @property
    def requirement(self) -> str:
        raise NotImplementedError

    @property
    def edges(self) -> tuple[int, ...]:
        """The sizes on either side of it, which conformance tries."""
        return ()


@dataclass(frozen=True)
class OneOf(Limit):
    values: tuple[object, ...]

    def allows(self, value: object) -> bool:
        return value in self.values

    @property
    def requirement(self) -> str:
        return " or ".join(map(show, self.values))

    @property
    def edges(self) -> tuple[int, ...]:
        sizes = [value for value in self.values if type(value) is int]
        return (*sizes, max(sizes) + 1) if sizes else ()


@dataclass(frozen=True)
class AtMost(Limit):
    bound: int

    def allows(self, value: int) -> bool:
        return value <= self.bound

    @property
    def requirement(self) -> str:
        return f"at most {self.bound}"

    @property
    def edges(self) -> tuple[int, ...]:
        return self.bound, self.bound + 1


@dataclass(frozen=True)
class MultipleOf(Limit):
    step: int

    def allows(self, value: int) -> bool:
        return value % self.step == 0

    @property
    def requirement(self) -> str:
        return f"a multiple of {self.step}"

    @property
    def edges(self) -> tuple[int, ...]:
        return self.step, self.step + 1, 3 * self.step - 1, 3 * self.step


@dataclass(frozen=True)
class Kernel:
    """One implementation of one op."""

    op: str
    backend: str
    #: The backend's name, or a variant of it such as "avx512_bf16".
    name: str
    #: Makes the implementation from a spec that the limits allow, and a `torch.device`.
    factory: Callable[[Any, Any], Any]
    #: None runs on every type of device.
    device_type: str | None = None
    features: tuple[str, ...] = ()
    limits: tuple[Limit, ...] = ()
    #: Whether a row's bits are the same in any batch and at any thread count.
    invariant: bool = False
    #: The folder of its recorded conformance runs or, from a plug-in, its author's word.
    evidence: Path | Evidence = RECORDED_RUNS
    #: Orders the variants of one backend; the highest is preferred.
    priority: int = 0
    #: A recorded run counts only while these files, and those that they bring in, are unchanged.
    sources: tuple[Path, ...] = ()

    @property
    def id(self) -> str:
        return f"{self.op}/{self.name}"


def show(value: object) -> str:
    return str(value).removeprefix("torch.")
