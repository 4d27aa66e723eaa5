"""`verikern serve` on two ranks, each started as torchrun would start it on its own machine."""

import contextlib
import os
import signal
import socket
import subprocess

import pytest
from served import COMMAND, COMPLETIONS, LONG, PATIENCE, error_of, serve_command, wait_for

pytestmark = pytest.mark.slow


@contextlib.contextmanager
def two_ranks(folder, log, *flags_of_rank_1):
    """Yields a client of rank 0, and the process of rank 1."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = {"TORCHELASTIC_RUN_ID": "x", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    launch |= {"WORLD_SIZE": "2", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
    launch |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    first, second = (os.environ | launch | {"RANK": rank} for rank in "01")
    flags = str(folder), "--tensor-parallel-size=2"
    with subprocess.Popen([*COMMAND, "--port=0", *flags, *flags_of_rank_1], env=second) as other:
        try:
            with serve_command(log, *flags, env=first) as http:
                yield http, other
        finally:
            other.kill()


def test_a_signal_to_every_rank_drains(tiny, tmp_path):
    with two_ranks(tiny("dense"), tmp_path / "log") as (http, other):
        body = LONG | {"stream": True, "max_tokens": 100}
        with http.stream("POST", COMPLETIONS, json=body) as response:
            lines = response.iter_lines()
            next(lines)
            for process in (other, http.process):
                process.send_signal(signal.SIGTERM)
            assert '"finish_reason":"length"' in "".join(lines)
        assert (http.process.wait(PATIENCE), other.wait(PATIENCE)) == (0, 0)


def test_an_idle_server_notices_a_dead_rank(tiny, tmp_path):
    with two_ranks(tiny("dense"), tmp_path / "log") as (http, other):
        assert http.answer(prompt="a")["choices"]
        other.kill()
        wait_for(lambda: http.get("/health").status_code != 200)
        assert error_of(http.get("/health"), 503)["code"] == "engine_failed"


def test_only_rank_0_needs_the_address(tiny, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flag = f"--port={taken.getsockname()[1]}"
        with two_ranks(tiny("dense"), tmp_path / "log", flag) as (http, _):
            assert http.answer(prompt="a")["choices"]
