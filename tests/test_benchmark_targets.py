"""The verdicts that benchmarks/targets.py gives on a saved run."""

import json
import subprocess
import sys
from pathlib import Path

from verikern.engine.defaults import DEFAULT_MODEL

SCRIPT = Path(__file__).parents[1] / "benchmarks/targets.py"
DECODE = "decode, batch 1"


def row(engine, weights, rate, ceiling=None):
    workload = {"workload": DECODE, "ceiling": ceiling, "bytes_per_second": 40e9}
    details = {"workloads": [workload]} if engine == "verikern" else None
    return {"engine": engine, "weights": weights, "rates": {DECODE: rate}, "details": details}


def test_a_format_is_held_to_its_peer_or_else_to_the_ceiling(tmp_path):
    rows = [
        row("verikern", "int8", 80, ceiling=200),
        row("llama.cpp", "int8", 50),
        row("verikern", "fp8", 75, ceiling=100),
        row("verikern", "mxfp4", 139, ceiling=200),
    ]
    run = {"version": 1, "model": DEFAULT_MODEL, "backend": "auto", "cpu": "x", "threads": 2}
    (saved := tmp_path / "results.json").write_text(json.dumps(run | {"rows": rows}))
    printed = subprocess.check_output([sys.executable, SCRIPT, saved], text=True)
    assert printed.splitlines()[2:] == [
        f"| int8 | {DECODE} | llama.cpp, Q8_0 | 1.60x | 1.5x | yes |",
        f"| fp8 | {DECODE} | the ceiling at 40 GB/s | 75.0% | 70% | yes |",
        f"| mxfp4 | {DECODE} | the ceiling at 40 GB/s | 69.5% | 70% | **no** |",
    ]
