"""`verikern serve` on two ranks, each started as torchrun would start it on its own machine."""

import contextlib
import os
import re
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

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


@contextlib.contextmanager
def stuck_in_a_request(http, other):
    """Yields the future of a request that waits for a suspended rank."""
    other.send_signal(signal.SIGSTOP)
    with ThreadPoolExecutor(1) as pool:
        response = pool.submit(http.post, COMPLETIONS, json=LONG, timeout=2 * PATIENCE)
        http.wait_until_holding(1)
        yield response


def test_a_suspended_rank_fails_the_request_and_the_health_check(tiny, tmp_path):
    with two_ranks(tiny("dense"), tmp_path / "log") as (http, other):
        with stuck_in_a_request(http, other) as response:
            assert error_of(response.result(), 503)["code"] == "engine_failed"
        assert error_of(http.get("/health"), 503)["code"] == "engine_failed"
        http.process.send_signal(signal.SIGTERM)
        assert http.process.wait(PATIENCE) == 1
    assert "rank 1 gave no sign of life for 30 s" in (tmp_path / "log").read_text()


def test_a_second_signal_does_not_wait_for_a_suspended_rank(tiny, tmp_path):
    with (
        two_ranks(tiny("dense"), tmp_path / "log") as (http, other),
        stuck_in_a_request(http, other) as response,
    ):
        http.process.send_signal(signal.SIGTERM)
        wait_for(http.refuses_connections)
        http.process.send_signal(signal.SIGTERM)
        assert http.process.wait(PATIENCE) == 1
        error_of(response.result(), 503)
    assert int(re.search(r"sign of life for (\d+) s", (tmp_path / "log").read_text())[1]) < 30


def test_only_rank_0_needs_the_address(tiny, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flag = f"--port={taken.getsockname()[1]}"
        with two_ranks(tiny("dense"), tmp_path / "log", flag) as (http, _):
            assert http.answer(prompt="a")["choices"]
