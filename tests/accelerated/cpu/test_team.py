"""The engine's own threads."""

import ctypes
import os
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from forking import assert_in_a_child
from other_builds import COMPILER, HERE, run
from tiny_models import generate, random_ids

import verikern as vk
from verikern.accelerated.cpu.team import own_team
from verikern.accelerated.native import build
from verikern.registry import thread_count
from verikern.registry.threads import forced_threads


def answer(llm):
    return generate(llm, [random_ids(200)], max_tokens=8, logprobs=0)[0].outputs


def helpers():
    """Each one's state, by its id."""
    stats = (path.read_text().split() for path in Path("/proc/self/task").glob("*/stat"))
    return {int(stat[0]): stat[2] for stat in stats if stat[1] == "(verikern)"}


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


@pytest.fixture
def llm(tiny):
    return vk.LLM(tiny("moe"), enable_prefix_caching=False)


def test_a_step_waits_for_no_helper_that_holds_no_work(llm):
    expected, libc = answer(llm), ctypes.CDLL(None)

    def with_frozen_helpers():
        first = answer(llm)
        assert eventually(lambda: list(helpers().values()) == ["S"] * 3)
        libc.signal(signal.SIGUSR1, libc.pause)  # a handler that never returns
        for helper in helpers():
            assert libc.tgkill(os.getpid(), helper, signal.SIGUSR1) == 0
        return first == answer(llm) == expected

    with forced_threads(4):
        assert_in_a_child(with_frozen_helpers)


def test_helpers_follow_the_thread_count_and_end_with_their_caller(llm):
    def new_helpers(threads):
        with forced_threads(threads):
            answer(llm)
        return eventually(lambda: len(helpers().keys() - before) == threads - 1)

    before = helpers().keys()
    with ThreadPoolExecutor(1) as pool:
        assert all(pool.map(new_helpers, (5, 2, 3)))
    assert eventually(lambda: helpers().keys() == before)


@pytest.mark.parametrize(
    "options", [{"op_backends": {"experts": "reference"}}, {"debug": "shadow"}]
)
def test_torch_keeps_its_threads_if_it_has_real_work_in_a_step(tiny, monkeypatch, options):
    def counts(llm):
        seen, forward = set(), llm._engine.runner.forward
        spy = lambda batch: seen.add(torch.get_num_threads()) or forward(batch)  # noqa: E731
        monkeypatch.setattr(llm._engine.runner, "forward", spy)
        torch.set_num_threads(2)
        answer(llm)
        return seen

    assert counts(vk.LLM(tiny("moe"))) == {1}
    assert counts(vk.LLM(tiny("moe"), **options)) == {2}


def test_only_the_callers_torch_loses_its_threads_and_only_for_a_while():
    torch.set_num_threads(2)
    usual, elsewhere = thread_count(), []
    with pytest.raises(KeyboardInterrupt), own_team():
        other = threading.Thread(target=lambda: elsewhere.append(torch.get_num_threads()))
        other.start()
        other.join()
        assert (torch.get_num_threads(), thread_count(), elsewhere) == (1, usual, [2])
        raise KeyboardInterrupt
    assert (torch.get_num_threads(), thread_count()) == (2, usual)


@pytest.mark.slow
@pytest.mark.parametrize("weakened", [None, "working = false", "open_ = ++jobs_"])
def test_the_team_is_ordered_on_any_cpu(tmp_path, weakened):
    source = (build.CPU.csrc / "team.cpp").read_text()
    if weakened:
        name, value = weakened.split(" = ")
        source = source.replace(weakened, f"{name}.store({value}, std::memory_order_relaxed)")
    (team := tmp_path / "team.cpp").write_text(source)
    flags = "-std=c++17", "-O1", "-fsanitize=thread", f"-I{build.CPU.csrc}", '-DVK_SOURCE_HASH=""'
    files = HERE / "team_races.cpp", team, build.CPU.csrc / "runtime.cpp"
    run(*COMPILER, *flags, *files, "-o", tmp_path / "races")
    # The sanitizer does not allow for as much address randomization as some kernels use.
    fixed = [] if subprocess.run(["setarch", "-R", "true"]).returncode else ["setarch", "-R"]
    result = subprocess.run([*fixed, tmp_path / "races"], capture_output=True, text=True)
    assert ("data race" in result.stderr, result.returncode != 0) == (bool(weakened),) * 2
