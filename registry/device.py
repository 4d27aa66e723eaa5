"""The description of a device that selection works from."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Device:
    """A real or imagined device, as plain data."""

    type: str
    name: str = ""
    features: frozenset[str] = frozenset()
    #: Features that the hardware has but that this process may not use, with the reason.
    blocked: Mapping[str, str] = field(default_factory=dict)
    #: Why kernels cannot be loaded or trusted, by `Kernel.name` or, for one op, `Kernel.id`.
    unavailable: Mapping[str, str] = field(default_factory=dict)


def device_label(device_type: str) -> str:
    """What logs call a type of device."""
    return "GPU" if device_type == "cuda" else device_type.upper()
