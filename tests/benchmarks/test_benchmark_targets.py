"""The verdicts that the scripts in benchmarks/ give on what they measured."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

from verikern.engine.planning.defaults import DEFAULT_MODEL

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
DECODE = "decode, batch 1"


def test_a_format_is_held_to_its_peer(tmp_path):
    rows = [
        {"engine": engine, "weights": weights, "rates": {DECODE: rate}, "details": None}
        for weights, ours, theirs in [("int8", 80, 50), ("int4", 139, 100)]
        for engine, rate in [("verikern", ours), ("llama.cpp", theirs)]
    ]
    run = {"version": 1, "model": DEFAULT_MODEL, "backend": "auto", "cpu": "x", "threads": 2}
    (saved := tmp_path / "results.json").write_text(json.dumps(run | {"rows": rows}))
    printed = subprocess.check_output([sys.executable, BENCHMARKS / "targets.py", saved], text=True)
    assert printed.splitlines()[2:] == [
        f"| int8 | {DECODE} | llama.cpp, Q8_0 | 1.60x | 1.5x | yes |",
        f"| int4 | {DECODE} | llama.cpp, Q4_0 | 1.39x | 1.4x | **no** |",
    ]


def test_a_share_of_the_ceiling_is_the_median_of_each_rounds_own(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    script = runpy.run_path(str(BENCHMARKS / "decode_share.py"))

    def rounds(*pairs):
        return [script["Reading"](rate, ceiling, ceiling * 0.4e9) for rate, ceiling in pairs]

    readings = {
        "int4": rounds((50, 100)),
        "fp8": rounds((60, 80), (66, 110), (72, 100)),  # the ratio of its medians is 66%
        "mxfp4": rounds((90, 100), (139, 200), (100, 200)),  # one lucky round
    }
    assert script["table"](readings).splitlines()[2:] == [
        "| int4 | 50.0 | 40 | 50.0% | 50% to 50% |  |  |",
        "| fp8 | 66.0 | 40 | 72.0% | 60% to 75% | 70% | yes |",
        "| mxfp4 | 100.0 | 80 | 69.5% | 50% to 90% | 70% | **no** |",
    ]
