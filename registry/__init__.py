"""Capabilities, selection and refusals. Nothing here knows a particular op."""

from .device import Device
from .errors import UnsupportedError
from .kernel import BACKENDS, AtMost, Evidence, Kernel, Limit, MultipleOf, OneOf, Spec
from .notices import notices, warn_once
from .selection import Loser, Reason, Selection, accepts, nearest_allowed, resolve, why_unavailable
from .threads import thread_count

__all__ = [
    "BACKENDS",
    "AtMost",
    "Device",
    "Evidence",
    "Kernel",
    "Limit",
    "Loser",
    "MultipleOf",
    "OneOf",
    "Reason",
    "Selection",
    "Spec",
    "UnsupportedError",
    "accepts",
    "nearest_allowed",
    "notices",
    "resolve",
    "thread_count",
    "warn_once",
    "why_unavailable",
]
