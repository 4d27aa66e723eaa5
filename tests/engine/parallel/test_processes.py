"""Ranks as real processes: started by rank 0, or by torchrun."""

import gc
import json
import os
import signal
import subprocess
import sys
import time
from unittest.mock import Mock

import psutil
import pytest
import torch
from tiny_models import TIERS, copy, edit_tensors, generate, random_ids

import verikern as vk
from verikern.bench.quality import logits
from verikern.engine.parallel.place import place_for
from verikern.engine.parallel.workers import Workers
from verikern.engine.planning.options import Options
from verikern.registry.errors import RankError

PROMPTS = [random_ids(length, seed=length) for length in (3, 50)]
EXACT = {"backend": "reference", "dtype": "float32"}
PATIENCE = 60


def worker_of(llm):
    return llm._engine.runner.ranks._workers.processes[1]


def tokens(llm):
    return [out.outputs[0].token_ids for out in generate(llm, PROMPTS, max_tokens=8)]


def interrupt_the_next_step(ranks):
    def gather(x):
        del ranks.gather
        signal.raise_signal(signal.SIGINT)
        return ranks.gather(x)

    ranks.gather = gather


def test_two_ranks_against_one(tiny):
    cores, threads = os.sched_getaffinity(0), torch.get_num_threads()
    one = vk.LLM(tiny("moe"), **EXACT)
    two = vk.LLM(tiny("moe"), tensor_parallel_size=2, **EXACT)
    assert tokens(two) == tokens(one)
    torch.testing.assert_close(logits(two._engine, PROMPTS[1]), logits(one._engine, PROMPTS[1]))
    assert "The share of rank 0, of 2 ranks" in two.explain()
    worker = worker_of(two)
    if len(cores) > 1:
        assert not os.sched_getaffinity(0) & os.sched_getaffinity(worker.pid)

    worker.terminate()  # as systemd does to every process of a service
    interrupt_the_next_step(two._engine.runner.ranks)
    with pytest.raises(KeyboardInterrupt):
        tokens(two)
    assert tokens(two) == tokens(one)

    del two
    gc.collect()
    assert worker.poll() == 0
    assert (os.sched_getaffinity(0), torch.get_num_threads()) == (cores, threads)


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_models_whose_lives_overlap_give_the_cores_back(monkeypatch, order):
    """As in `llm = vk.LLM(...)` run twice, where the second loads before the first is dropped."""
    jobs, cores = [], os.sched_getaffinity(0)

    def start(command, **_):
        jobs.append(json.loads(command[-1]))
        return Mock()

    monkeypatch.setattr(subprocess, "Popen", start)
    threads = torch.get_num_threads()
    both = [Workers("model", Options(), place_for(2)) for _ in order]
    held = os.sched_getaffinity(0), torch.get_num_threads()
    both[order[0]].stop()
    between = os.sched_getaffinity(0), torch.get_num_threads()
    both[order[1]].stop()
    assert (os.sched_getaffinity(0), torch.get_num_threads()) == (cores, threads)
    assert between == held
    assert (jobs[0]["cores"], jobs[0]["threads"]) == (jobs[1]["cores"], jobs[1]["threads"])


def test_a_killed_rank_is_an_error(tiny):
    llm = vk.LLM(tiny("dense"), backend=TIERS[-1], tensor_parallel_size=2)
    stream = llm.stream("a", vk.SamplingParams(max_tokens=400, ignore_eos=True))
    next(stream)
    worker_of(llm).kill()
    killed = time.monotonic()
    with pytest.raises(RankError, match="rank 1 was ended by SIGKILL"):
        list(stream)
    assert time.monotonic() - killed < PATIENCE  # and not a collective's timeout
    with pytest.raises(RankError, match="must be loaded again"):
        tokens(llm)


@pytest.mark.slow
def test_a_worker_that_cannot_load_says_why(tiny, tmp_path):
    name = "model.layers.1.mlp.up_proj.weight"
    folder = copy(tiny("dense"), tmp_path)
    edit_tensors(folder, lambda tensors: tensors[name][-1].fill_(torch.nan))
    before = psutil.Process().children()
    with pytest.raises(RankError, match=f"rank 1 failed: ValueError: tensor {name} has NaN"):
        vk.LLM(folder, quantization="int8", tensor_parallel_size=2)
    assert psutil.Process().children() == before


@pytest.mark.slow
def test_workers_leave_when_rank_0_is_killed(tiny):
    script = (
        "import sys, time, verikern as vk; llm = vk.LLM(sys.argv[1], tensor_parallel_size=2);"
        "print('loaded', flush=True); time.sleep(600)"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script, tiny("dense")], stdout=subprocess.PIPE
    ) as first:
        first.stdout.readline()
        [worker] = psutil.Process(first.pid).children()
        first.kill()
    deadline = time.monotonic() + PATIENCE
    while worker.is_running() and worker.status() != psutil.STATUS_ZOMBIE:
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.mark.slow
def test_under_torchrun(tiny):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    flags = ["--model", str(tiny("moe")), "--backend", "reference", "--dtype", "float32"]
    command = [os.path.join(os.path.dirname(sys.executable), "verikern"), "generate", "abc", *flags]
    command += ["--max-tokens", "8", "--json"]
    split = [*launcher, "--local-addr=127.0.0.1", *command, "--tensor-parallel-size", "2"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    one, two = (
        json.loads(subprocess.check_output(args, env=environment))["outputs"]
        for args in (command, split)
    )
    assert one == two


def test_torchrun_must_start_as_many_ranks_as_are_asked_for(monkeypatch):
    given = {"RANK": "3", "WORLD_SIZE": "4", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"}
    for name, value in {"TORCHELASTIC_RUN_ID": "x", **given}.items():
        monkeypatch.setenv(name, value)
    assert tuple(vars(place_for(4)).values()) == (3, 4, 1, 2, True, None)
    assert place_for(1).ranks == 1
    with pytest.raises(ValueError, match="is 2, but torchrun started 4"):
        place_for(2)
