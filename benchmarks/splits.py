"""How evenly Qwen3-30B-A3B's steps would be shared between many threads. It needs only one core.

The real kernels split one layer's work, on random int8 weights. Each thread's tasks are then timed
alone, one thread after another, and none takes from another's. A step is computed from those times.
"""

import argparse
import ctypes
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import random_models
import torch
from common import table_head, table_row
from peers.install import DEFAULT_DIR

from verikern.accelerated.cpu.call import Call
from verikern.accelerated.native import build, library
from verikern.accelerated.native.call import Struct
from verikern.bench import speed
from verikern.engine.loading.model import Model
from verikern.engine.planning.options import Options
from verikern.engine.runtime import runner
from verikern.engine.runtime.engine import Engine
from verikern.registry.threads import forced_threads

LAYERS, THREADS, REPEATS, MOST_JOBS = 48, (8, 32, 64), 5, 8
QWEN = {
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 1,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
    "rope_theta": 1e6,
}
WORKLOADS = (
    speed.Workload("decode at 512", 1, 512, 1),
    speed.Workload("decode at 4,096", 1, 4096, 1),
    speed.Workload("decode, batch 16", 16, 64, 1),
    speed.Workload("prefill 512", 1, 512, 0),
)
#: A call's name, and the seconds [1 + jobs, threads]. The first row is what the caller does alone.
Timed = tuple[str, torch.Tensor]


def rehearsed_step(engine: Engine, threads: int) -> list[Timed]:
    calls, run, dll = list[Timed](), Call.__call__, library.installed(build.CPU).dll

    def rehearse(call: Call) -> None:
        seconds = torch.zeros(1 + MOST_JOBS, threads, dtype=torch.float64)
        jobs = torch.zeros(1, dtype=torch.int64)
        fields = {"seconds": seconds[1:], "jobs": jobs, "most_jobs": MOST_JOBS, "threads": threads}
        arguments = Struct("RehearsalArgs", fields)
        dll.vk_rehearse(ctypes.c_void_p(arguments._pointer))
        start = time.perf_counter()
        run(call)
        whole = time.perf_counter() - start
        dll.vk_rehearse(None)
        seconds[0, 0] = whole - seconds.sum()
        name = call._symbol.removeprefix(f"vk_{engine.plan.selections[0].require().backend}_")
        if "matrices" in call._kept and "out_features" in call._kept:
            name += f" to {call._kept['out_features']:,}"
        calls.append((name, seconds[: 1 + int(jobs)]))

    with forced_threads(threads), mock.patch.object(Call, "__call__", rehearse):
        engine.step()
    return calls


def least_times(engine: Engine, w: speed.Workload, threads: int) -> Iterator[Timed]:
    runs = []
    for _ in range(REPEATS):
        requests = speed.random_requests(engine, w.seqs, w.prompt)
        if w.steps:
            speed.prefill(engine, requests)
        else:
            engine.scheduler = engine._new_scheduler()  # with an empty prefix cache
            engine.add(requests)
        runs.append(rehearsed_step(engine, threads))
        engine.abort(requests)
    for same in zip(*runs, strict=True):
        yield same[0][0], torch.stack([seconds for _, seconds in same]).amin(0)


def summary(calls: list[Timed], threads: int) -> list[str]:
    jobs, alone, work, longest, idle = 0, 0.0, 0.0, 0.0, Counter[str]()
    for index, (name, seconds) in enumerate(calls):
        # The embedding is first, and the last norm, the LM head and the sampler are last.
        times = LAYERS if 0 < index < len(calls) - 3 else 1
        shared = times * seconds[1:]
        own, total = float(shared.amax(1).sum()), float(shared.sum())
        jobs, alone = jobs + times * len(shared), alone + times * float(seconds[0, 0])
        work, longest = work + total, longest + own
        idle[name] += own - total / threads
    busiest = alone + longest
    shares = f"{busiest / (alone + work):.1%}", f"{alone / busiest:.0%}"
    return [str(jobs), *shares, f"{idle.total() / longest:.0%}", idle.most_common(1)[0][0]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=DEFAULT_DIR / "random-models")
    args = parser.parse_args()
    model = random_models.save(QWEN, args.folder / "Qwen3-30B-A3B-1-layer")
    runner.joined = list
    options = Options(quantization="int8", speculative_config=None, max_model_len=8192)
    engine = Model(model, options).load()
    titles = "synchronizations", "busiest thread's share", "of it, done alone", "idle in the rest"
    print(table_head("step", "threads", *titles, "most of all in"))
    for w in WORKLOADS:
        for threads in THREADS:
            cells = summary(list(least_times(engine, w, threads)), threads)
            print(table_row(w.name, str(threads), *cells), flush=True)


if __name__ == "__main__":
    main()
