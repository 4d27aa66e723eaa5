"""Holds the calls of a running model to their ops' records."""

from .monitor import Shadow
from .report import Report
from .watched import Watched, watch

__all__ = ["Report", "Shadow", "Watched", "watch"]
