"""The server's benchmarks, on tiny models. No speed is asserted."""

import subprocess
import sys
from pathlib import Path

import pytest
from served import STARTING

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "server.py"


@pytest.mark.slow
def test_the_benchmark_gets_the_offline_answers_from_the_server(tiny):
    sizes = "--clients=3", "--rounds=2", "--prompt-tokens=5", "--output-tokens=4"
    command = sys.executable, SCRIPT, "--model", tiny("dense"), *sizes
    done = subprocess.run(command, capture_output=True, text=True, timeout=STARTING, check=False)
    assert done.returncode == 0, done.stderr
    assert "answers equal to offline: 6 of 6" in done.stdout


@pytest.mark.slow
def test_a_short_soak_passes():
    """The server's memory still grows during the first two thousand requests."""
    command = sys.executable, SCRIPT.with_name("soak.py"), "--requests=4000"
    done = subprocess.run(command, capture_output=True, text=True, timeout=STARTING, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
