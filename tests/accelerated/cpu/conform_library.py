"""Runs conformance on a library that a test chose: conform_library.py FOLDER FEATURES ARGS...

FEATURES, joined by commas, are those that are modelled in software.
"""

import faulthandler
import sys
from dataclasses import replace
from pathlib import Path

from verikern.accelerated.cpu import device
from verikern.accelerated.native import build
from verikern.cli.main import main


def use_library(folder, features):
    build.CPU = build.CpuRecipe(Path(folder))
    cpu = device.describe_cpu()
    device.describe_x86 = lambda *_: replace(cpu, features=cpu.features | set(features.split(",")))


if __name__ == "__main__":
    # Its handlers would replace those of the instruction trap and of the sanitizers.
    faulthandler.enable = lambda *args, **kwargs: None
    use_library(*sys.argv[1:3])
    sys.exit(main(["conform", "--json", *sys.argv[3:]]))
