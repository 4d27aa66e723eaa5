"""Capabilities, selection and refusals. Nothing here knows a particular op."""

# ruff: noqa: F401
# mypy: implicit-reexport

from .device import Device
from .errors import UnsupportedError
from .kernel import BACKENDS, AtMost, Evidence, Kernel, Limit, MultipleOf, OneOf, Spec
from .notices import notices, warn_once
from .selection import Loser, Reason, Selection, accepts, nearest_allowed, resolve, why_unavailable
from .threads import thread_count
