"""The verdicts that the scripts in benchmarks/ give on what they measured."""

import json
import subprocess
import sys
from pathlib import Path

from verikern.engine.planning.defaults import DEFAULT_MODEL

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
DECODE = "decode, batch 1"


def test_a_format_is_held_to_its_peer(tmp_path):
    rows = [
        {"engine": engine, "weights": weights, "rates": {DECODE: rate}, "details": None}
        for engine, weights, rate in [
            *[("verikern", "int8", 80), ("verikern", "Q8_0", 67), ("llama.cpp", "Q8_0", 50)],
            *[("verikern", "int4", 139), ("llama.cpp", "Q4_0", 100), ("verikern", "mxfp4", 125)],
        ]
    ]
    run = {"version": 2, "model": DEFAULT_MODEL, "backend": "auto", "cpu": "x", "threads": 2}
    (saved := tmp_path / "results.json").write_text(json.dumps(run | {"rows": rows}))
    printed = subprocess.check_output([sys.executable, BENCHMARKS / "targets.py", saved], text=True)
    assert printed.splitlines()[2:] == [
        f"| int8 | {DECODE} | llama.cpp, Q8_0 | 1.60x | 1.5x | yes |",
        f"| int4 | {DECODE} | llama.cpp, Q4_0 | 1.39x | 1.4x | **no** |",
        f"| mxfp4 | {DECODE} | verikern, int4 | 0.90x | 0.85x | yes |",
        f"| Q8_0 | {DECODE} | llama.cpp, Q8_0 | 1.34x | 1.35x | **no** |",
    ]
