"""The one resolver behind dispatch, `explain` and error messages: a pure function of its input."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from .device import Device
from .errors import UnsupportedError
from .kernel import BACKENDS, Kernel, Spec, show
from .plugins import backends


@dataclass(frozen=True)
class Reason:
    """Why a kernel lost: it cannot run here, cannot take this call, or is not the best."""

    kind: Literal["unavailable", "unsupported", "not preferred"]
    text: str

    def __str__(self) -> str:
        return f"{self.kind}: {self.text}"


@dataclass(frozen=True)
class Loser:
    kernel: Kernel
    reasons: tuple[Reason, ...]

    def __str__(self) -> str:
        return f"{self.kernel.name}: {'; '.join(map(str, self.reasons))}"


@dataclass(frozen=True)
class Selection:
    spec: Spec
    backend: str
    winner: Kernel | None
    #: Best first.
    losers: tuple[Loser, ...]

    def require(self) -> Kernel:
        """The winner, or an `UnsupportedError` with the reasons against what was asked for."""
        if self.winner:
            return self.winner
        asked = [loser for loser in self.losers if self.backend in ("auto", loser.kernel.backend)]
        reasons = "".join(f"\n  {loser}" for loser in asked) or " it has no kernel for this op"
        raise UnsupportedError(f"backend {self.backend!r} cannot run {self.spec.op}:{reasons}")


def resolve(
    kernels: Iterable[Kernel],
    spec: Spec,
    device: Device,
    backend: str = "auto",
    *,
    or_below: bool = False,
) -> Selection:
    """Picks the best kernel of `backend`, or with `or_below` of it and the tiers below it."""
    check_backend_name(backend)
    below = backends()[backend] if or_below and backend != "auto" else ()
    winner, losers = None, []
    for kernel in sorted((k for k in kernels if k.op == spec.op), key=rank):
        reasons = [Reason("unavailable", text) for text in why_unavailable(kernel, device)]
        reasons += [Reason("unsupported", text) for text in _why_unsupported(kernel, spec)]
        if backend != "auto" and kernel.backend not in (backend, *below):
            reasons.append(Reason("not preferred", f"backend {backend!r} was asked for"))
        elif winner:
            reasons.append(Reason("not preferred", f"{winner.name} ranks higher"))
        if reasons:
            losers.append(Loser(kernel, tuple(reasons)))
        else:
            winner = kernel
    return Selection(spec, backend, winner, tuple(losers))


def check_backend_name(backend: str) -> None:
    if backend not in ("auto", *BACKENDS) and backend not in backends():
        raise ValueError(f"unknown backend {backend!r}; choose from auto, {', '.join(backends())}")


def why_unavailable(kernel: Kernel, device: Device) -> list[str]:
    """Every reason that `kernel` cannot run on `device`, whatever the call."""
    if kernel.device_type not in (None, device.type):
        return [f"it runs on {kernel.device_type}, and the device is {device.type}"]
    for key in (kernel.name, kernel.id):
        if key in device.unavailable:
            return [device.unavailable[key]]
    missing: dict[str, list[str]] = {}
    for feature in kernel.features:
        if feature not in device.features:
            cause = device.blocked.get(feature, f"this {device.type.upper()} lacks it")
            missing.setdefault(cause, []).append(feature)
    return [f"it needs {'+'.join(features)}, but {cause}" for cause, features in missing.items()]


def accepts(kernel: Kernel, spec: Spec) -> bool:
    """Whether its limits allow the call."""
    return not any(_why_unsupported(kernel, spec))


def nearest_allowed(kernel: Kernel, attribute: str, size: int) -> int:
    """The nearest size that its limits on `attribute` allow; `size` itself if none is found."""
    limits = [limit for limit in kernel.limits if limit.attribute == attribute]
    edges = [edge for limit in limits for edge in limit.edges if edge > 0]
    near = size, *edges, *(-(-size // edge) * edge for edge in edges)
    allowed = (n for n in near if all(limit.allows(n) for limit in limits))
    return min(allowed, key=lambda n: abs(n - size), default=size)


def _why_unsupported(kernel: Kernel, spec: Spec) -> Iterator[str]:
    for limit in kernel.limits:
        try:
            if not limit.allows(value := getattr(spec, limit.attribute)):
                yield f"{limit.attribute} is {show(value)}; use {limit.requirement}"
        except (AttributeError, TypeError) as error:  # a plug-in's must not stop other kernels
            yield f"its limit on {limit.attribute} cannot be applied: {error}"


def rank(kernel: Kernel) -> tuple[int, int, str]:
    """Plug-ins share the first place."""
    place = list(BACKENDS).index(kernel.backend) if kernel.backend in BACKENDS else -1
    return place, -kernel.priority, kernel.name
