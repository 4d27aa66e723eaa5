"""With VERIKERN_RECORD_INTO set to a folder, the tests that emulate a kernel record it there."""

import os
from dataclasses import replace
from pathlib import Path

from verikern.conformance.harness.recording import record

FOLDER = os.environ.get("VERIKERN_RECORD_INTO")


def recording_flags(name, emulator):
    """For `verikern conform`."""
    return f"--emulator={emulator}", *([f"--record={Path(FOLDER, name)}.json"] if FOLDER else [])


def record_as(name, emulator, results):
    """The regular cases' results of a kernel's stand-in, as those of the kernel `name`."""
    if FOLDER:
        renamed = (replace(one, kernel=replace(one.kernel, name=name)) for one in results)
        record(Path(FOLDER, f"{name}.json"), renamed, "regular", emulator)
