"""A rank that is suspended is an error, one that is slow is not, and a fork disturbs neither."""

import contextlib
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from types import SimpleNamespace

import psutil
import pytest
import torch
from tiny_models import generate

import verikern as vk
from verikern.engine.parallel import gloo, join, pulse
from verikern.engine.parallel.lockstep import LockstepRunner
from verikern.engine.parallel.place import Place
from verikern.engine.parallel.ranks import Ranks
from verikern.engine.runtime.graphs import DecodeGraphs
from verikern.engine.runtime.runner import Runner
from verikern.registry.errors import RankError

PATIENCE = 60


@pytest.fixture(autouse=True)
def _quick_beats(monkeypatch):
    """In this process only. The workers keep their own pace."""
    monkeypatch.setattr(pulse, "BEAT_SECONDS", 0.05)


@contextlib.contextmanager
def suspended(folder):
    """Yields a model whose second rank is stopped, and sees that the rank is killed in the end."""
    llm = vk.LLM(folder, tensor_parallel_size=2)
    worker = llm._engine.runner.ranks._workers.processes[1]
    worker.send_signal(signal.SIGSTOP)
    try:
        yield llm
        assert worker.poll() == -signal.SIGKILL
    finally:
        worker.kill()


def test_a_suspended_rank_fails_the_request(tiny):
    with suspended(tiny("dense")) as llm:
        for _ in range(2):
            with pytest.raises(RankError, match=r"rank 1 gave no sign of life for 1\.5 s"):
                generate(llm, ["a"])


@pytest.mark.slow
def test_a_suspended_rank_is_found_while_idle(tiny):
    with suspended(tiny("dense")) as llm:
        llm._engine.runner.ranks.pulse._thread.join(PATIENCE)
        with pytest.raises(RankError, match="rank 1 gave no sign of life"):
            llm._engine.runner.check()


@pytest.mark.slow
def test_closing_does_not_wait_for_a_suspended_rank(tiny, monkeypatch):
    monkeypatch.setattr(pulse, "SILENT_BEATS", 10**9)
    with suspended(tiny("dense")) as llm:
        llm._engine.runner.ranks.close()


@pytest.mark.slow
def test_one_ctrl_c_ends_the_wait_for_a_suspended_rank(tiny, monkeypatch):
    monkeypatch.setattr(pulse, "SILENT_BEATS", 10**9)
    with suspended(tiny("dense")) as llm:
        ends_soon, signals = gloo.ends_soon, [signal.SIGINT]

        def interrupted(work):
            if not (ended := ends_soon(work)) and signals:
                signal.raise_signal(signals.pop())
            return ended

        monkeypatch.setattr(gloo, "ends_soon", interrupted)
        with pytest.raises(KeyboardInterrupt):
            generate(llm, ["a"])
        with pytest.raises(RankError, match="no sign of life"):
            generate(llm, ["a"])


def test_a_rank_that_is_suspended_as_it_starts(tiny, monkeypatch):
    class Suspended(join.Workers):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.processes[1].send_signal(signal.SIGSTOP)

    monkeypatch.setattr(join, "Workers", Suspended)
    before = psutil.Process().children()
    with pytest.raises(RankError, match="rank 1 gave no sign of life"):
        vk.LLM(tiny("dense"), tensor_parallel_size=2)
    assert psutil.Process().children() == before


def on_each(action, items):
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(action, items))


def ranks_in_threads(count, device="cpu"):
    store = torch.distributed.HashStore()
    return on_each(lambda r: Ranks(store, Place(r, count), torch.device(device)), range(count))


@pytest.mark.slow
def test_a_rank_whose_python_does_not_run_is_waited_for(monkeypatch):
    """As in a long step or a slow load, and even if that holds the interpreter's lock."""
    monkeypatch.setattr(gloo, "_CONNECTING", timedelta(seconds=3))
    first, *others = ranks = ranks_in_threads(3)
    for other in others:
        other.pulse._closing.set()
    beats, enough = [], threading.Event()
    beat = first.pulse.links[0].beat

    def counted():
        beats.append(beat())
        if len(beats) == 3 * pulse.SILENT_BEATS:
            enough.set()

    first.pulse.links[0].beat = counted

    def total(rank):
        assert rank is first or enough.wait(PATIENCE)
        rank.sum(x := torch.ones(1))
        return x.item()

    assert on_each(total, ranks) == [3, 3, 3]
    assert first.pulse.failure is None
    on_each(leave, ranks)


@pytest.mark.slow
def test_the_others_wait_for_a_rank_0_that_is_paused(monkeypatch):
    monkeypatch.setattr(gloo, "_CONNECTING", timedelta(seconds=2))
    first, other = ranks = ranks_in_threads(2)
    first.pulse._closing.set()
    while other.pulse.links[0].missed < 2 * pulse.SILENT_BEATS and not other.pulse.failure:
        time.sleep(pulse.BEAT_SECONDS)
    assert other.pulse.failure is None
    on_each(leave, ranks)


def leave(ranks):
    if ranks.place.rank:
        assert ranks.receive() is None
    ranks.close()


@pytest.fixture
def on_gpus(monkeypatch):
    """Two ranks with stand-ins for NCCL and for a graph, and what became of each rank's."""
    events = [], []

    def nccl(store, rank, count):
        note = events[rank].append
        return SimpleNamespace(shutdown=lambda: note("shut down"), abort=lambda: note("aborted"))

    class Graph:
        def __init__(self, rank):
            self.rank = rank

        def __del__(self):
            events[self.rank].append("graph freed")

    monkeypatch.setattr(torch.distributed, "ProcessGroupNCCL", nccl, raising=False)
    ranks = ranks_in_threads(2, "cuda")
    for rank, own in enumerate(ranks):
        runner = LockstepRunner.__new__(LockstepRunner)
        runner.decoder, runner.graphs = SimpleNamespace(ranks=own), DecodeGraphs()
        monkeypatch.setattr(
            Runner, "capture", lambda self, rank: self.graphs.add(1, Graph(rank), 0)
        )
        runner.capture(rank)
    return ranks, events


def test_graphs_are_freed_before_nccl_is_shut_down(on_gpus):
    ranks, events = on_gpus
    for own in ranks:
        own.pulse._closing.set()  # or the one that is slower may find the other gone
    on_each(leave, ranks)
    assert events == (["graph freed", "shut down"],) * 2


def test_after_a_failure_nccl_is_aborted_on_every_rank(on_gpus):
    (first, other), events = on_gpus
    first.fail("a test")
    first.close()
    other.pulse._thread.join(PATIENCE)
    other.close()
    assert events == (["graph freed", "aborted"], ["aborted", "graph freed"])


FORKING = """
import os, sys, verikern as vk
from verikern.registry.errors import RankError

llm = vk.LLM(sys.argv[1], tensor_parallel_size=2)
def answer():
    return llm.generate("a", vk.SamplingParams(temperature=0), use_tqdm=False)[0].outputs
expected, workers = answer(), llm._engine.runner.ranks._workers
for drops_it in (True, False):
    if not os.fork():
        try:
            answer()
        except RankError as error:
            print(error, flush=True)
        if drops_it:
            del llm, workers
        sys.exit()  # through the finalizers
    assert os.wait()[1] == 0
    assert answer() == expected and os.listdir(workers.meeting)
del llm
assert workers.processes[1].poll() == 0 and not os.path.exists(workers.meeting)
"""


@pytest.mark.slow
def test_a_forked_child_is_refused_and_leaves_the_ranks_alone(tiny):
    command = [sys.executable, "-c", FORKING, tiny("dense")]
    out = subprocess.check_output(command, text=True, timeout=5 * PATIENCE)
    assert out.count("the ranks belong to the process that forked this one") == 2
