"""Runs conformance on a library that a test built: conform_library.py FOLDER FEATURES ARGS...

FEATURES, joined by commas, are those that the library models in software.
"""

import sys
from dataclasses import replace
from pathlib import Path

from verikern.accelerated.cpu import build, library
from verikern.conformance.__main__ import main

if __name__ == "__main__":
    folder, features, *args = sys.argv[1:]
    build.IN_PLACE = Path(folder)
    built = library.installed()
    cpu = built.describe_cpu()
    built.describe_cpu = lambda: replace(cpu, features=cpu.features | set(features.split(",")))
    sys.exit(main(args))
