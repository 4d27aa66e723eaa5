"""The speed of vLLM and of transformers, each in a process of its own."""

import json
import os
import sys
from dataclasses import asdict
from pathlib import Path

from verikern.bench.speed import Workload
from verikern.registry import thread_count

from .install import output_of
from .results import Rates


def vllm(folder: str, peers_dir: Path, workloads: list[Workload], repeats: int) -> Rates:
    cores = sorted(os.sched_getaffinity(0))[: thread_count()]
    settings = {
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_CPU_KVCACHE_SPACE": "2",
        "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, cores)),
        "LD_PRELOAD": f"libtcmalloc_minimal.so.4:{peers_dir / 'vllm-env/lib/libiomp5.so'}",
    }
    python = peers_dir / "vllm-env/bin/python"
    return _timed(python, "vllm", folder, workloads, repeats, settings)


def transformers(folder: str, workloads: list[Workload], repeats: int) -> Rates:
    settings = {"OMP_NUM_THREADS": str(thread_count())}
    return _timed(Path(sys.executable), "transformers", folder, workloads, repeats, settings)


def _timed(
    python: Path,
    name: str,
    folder: str,
    workloads: list[Workload],
    repeats: int,
    env: dict[str, str],
) -> Rates:
    described = json.dumps([asdict(w) for w in workloads])
    script = Path(__file__).with_name("python_peer.py")
    output = output_of([python, script, name, folder, described, repeats], env)
    line = next(line for line in output.splitlines() if line.startswith("RATES "))
    return dict(json.loads(line.removeprefix("RATES ")))
