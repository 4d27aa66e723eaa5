"""Runs verikern and its peers on the same cores, one after another, and prints the comparison.

The peers are installed under --peers-dir on first use, which takes a while. Keep the machine idle.
"""

import argparse
import json
import os
import statistics
import sys
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import peers
import targets
from peers import output_of
from results import FORMATS, OURS, Rates, Results, Row

from verikern.bench import speed
from verikern.bench.speed import WORKLOADS, Workload
from verikern.engine.planning.defaults import DEFAULT_MODEL
from verikern.engine.planning.options import Options
from verikern.ops.catalog import describe
from verikern.registry import thread_count

PEERS = ("llama.cpp", "vllm", "transformers")
COLUMNS = dict(zip(("prefill", "decode", "batch", "long"), WORKLOADS, strict=True))
LONG = COLUMNS["long"]


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    flag = parser.add_argument
    flag("--model", default=DEFAULT_MODEL)
    flag("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    flag("--peers", nargs="*", choices=PEERS, help="by default, all that suit the backend")
    flag("--columns", nargs="+", choices=COLUMNS, default=COLUMNS)
    flag("--long", nargs="*", choices=FORMATS, default=["int8"], help="the long column's formats")
    flag("--backend", choices=("auto", "avx2"), default="auto", help="ours, and llama.cpp's")
    flag("--save", type=Path, metavar="FILE", help="as JSON, for chart.py and targets.py")
    flag("--peers-dir", type=Path, default=peers.DEFAULT_DIR)
    flag("--repeats", type=int, default=3)
    flag("--peer-repeats", type=int, help="by default, as --repeats")
    args = parser.parse_args()
    suitable = {"llama.cpp"} if args.backend == "avx2" else set(PEERS)
    args.peers = suitable if args.peers is None else set(args.peers)
    if args.peers - suitable:
        parser.error("llama.cpp is the only peer that can be held to AVX2")
    args.peer_repeats = args.peer_repeats or args.repeats
    return args


def main() -> None:
    args = arguments()
    results = Results(args.model, args.backend, describe().name, thread_count())
    if args.save:
        results.save(args.save)  # a bad path fails before the slow work
    chosen = [w for name, w in COLUMNS.items() if name in args.columns]
    names = [w.name for w in chosen]

    def show(label: str, rates: Rates) -> None:
        cells = (f"{rates[name]:.1f}" if rates.get(name) else "" for name in names)
        print(f"| {label} | {' | '.join(cells)} |", flush=True)

    for row in measure(args, chosen):
        if not results.rows:
            print(f"| tokens/s | {' | '.join(names)} |\n" + "|---" * (len(names) + 1) + "|")
        results.rows.append(row)
        if row.details:
            ceilings = {w["workload"]: w["ceiling"] for w in row.details["workloads"]}
            show(f"ceiling, {row.weights}", ceilings)
        show(f"**{row.label}**" if row.engine == OURS else row.label, row.rates)
        if args.save:
            results.save(args.save)
    if ratios := targets.table(results):
        print(f"\n{ratios}")


def measure(args: argparse.Namespace, chosen: list[Workload]) -> Iterator[Row]:
    folder, short = peers.local_folder(args.model), [w for w in chosen if w != LONG]
    llama = None
    if "llama.cpp" in args.peers:
        llama = LlamaCpp(folder, args.peers_dir, args.backend, args.peer_repeats)
    if "vllm" in args.peers:
        peers.install(args.peers_dir, "vllm")
    for weights in args.formats:
        if workloads := chosen if weights in args.long else short:
            yield verikern(folder, weights, args.backend, workloads, args.repeats)
            if llama and (kind := FORMATS[weights]):
                yield Row("llama.cpp", weights, {w.name: llama.rate(kind, w) for w in workloads})
    if "vllm" in args.peers and short:
        yield Row("vLLM", "bf16", vllm(folder, args.peers_dir, short, args.peer_repeats))
    if "transformers" in args.peers and short:
        yield Row("transformers", "bf16", transformers(folder, short, args.peer_repeats))


def verikern(
    folder: str, weights: str, backend: str, workloads: list[Workload], repeats: int
) -> Row:
    quantization = None if weights == "bf16" else weights
    options = Options(dtype="bfloat16", backend=backend, quantization=quantization)
    details = speed.run(folder, options, repeats, workloads)
    del details["model"]  # a path on this machine
    rates = {row["workload"]: row["tokens_per_second"] for row in details["workloads"]}
    return Row(OURS, weights, {name: rate for name, rate in rates.items() if rate}, details)


class LlamaCpp:
    """With flash attention on or off, whichever is faster for the workload."""

    def __init__(self, folder: str, peers_dir: Path, backend: str, repeats: int) -> None:
        self._folder, self._dir, self._repeats = folder, peers_dir.resolve(), repeats
        self._program = self._dir / "llama.cpp/build/bin/llama-batched-bench"
        self._env: dict[str, str] = {}
        self._long_settings = ["on", "off"]
        peers.install(peers_dir, "llama.cpp")
        if backend == "avx2":
            peers.install(peers_dir, "llama.cpp-avx2")
            libraries = self._dir / "llama.cpp/build-avx2/bin"
            self._env = {"LD_LIBRARY_PATH": str(libraries)}
            if f"{libraries}/libggml-cpu.so" not in output_of(["ldd", self._program], self._env):
                sys.exit(f"{self._program} would not load the AVX2 library in {libraries}")

    def rate(self, kind: str, w: Workload) -> float:
        if w != LONG:
            return max(self._run(kind, w, flash, self._repeats) for flash in ("on", "off"))
        # Each run needs a slow prefill. Attention is the same for every type of weights, so the
        # setting that wins for the first is kept for the others.
        rates = {flash: self._run(kind, w, flash, 1) for flash in self._long_settings}
        self._long_settings = [max(rates, key=rates.__getitem__)]
        return max(rates.values())

    def _run(self, kind: str, w: Workload, flash: str, repeats: int) -> float:
        command = [self._program, "-m", peers.gguf(self._folder, self._dir, kind), "-fa", flash]
        command += ["-t", thread_count(), "-c", w.seqs * (w.prompt + 256), "-npl", w.seqs]
        command += ["-npp", ",".join([str(w.prompt)] * repeats), "-ntg", w.steps or 1]
        lines = output_of([*command, "--output-format", "jsonl"], self._env).splitlines()
        results = [json.loads(line) for line in lines if line.startswith("{")]
        return statistics.median(r["speed_tg" if w.steps else "speed_pp"] for r in results)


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
    return python_peer(python, "vllm", folder, workloads, repeats, settings)


def transformers(folder: str, workloads: list[Workload], repeats: int) -> Rates:
    settings = {"OMP_NUM_THREADS": str(thread_count())}
    return python_peer(Path(sys.executable), "transformers", folder, workloads, repeats, settings)


def python_peer(
    python: Path,
    name: str,
    folder: str,
    workloads: list[Workload],
    repeats: int,
    env: dict[str, str],
) -> Rates:
    described = json.dumps([asdict(w) for w in workloads])
    script = peers.HERE / "python_peer.py"
    output = output_of([python, script, name, folder, described, repeats], env)
    line = next(line for line in output.splitlines() if line.startswith("RATES "))
    return dict(json.loads(line.removeprefix("RATES ")))


if __name__ == "__main__":
    main()
