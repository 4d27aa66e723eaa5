"""Runs verikern and its peers on the same cores, one after another, and prints the comparison.

The peers are installed under --peers-dir on first use, which takes a while. Keep the machine idle.
"""

import argparse
import json
import os
import statistics
import sys
from dataclasses import asdict
from pathlib import Path

import peers
from peers import output_of

from verikern.bench.speed import WORKLOADS, Workload
from verikern.engine.defaults import DEFAULT_MODEL
from verikern.registry import thread_count

PEERS = ("llama.cpp", "vllm", "transformers")
#: Our weight formats, and llama.cpp's type of the same size.
FORMATS = {"bf16": "BF16", "int8": "Q8_0", "int4": "Q4_0", "fp8": None, "mxfp4": None}
SHORT = [w for w in WORKLOADS if w.prompt <= 512]  # the long prompt is left to llama.cpp

Rates = dict[str, float]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument(
        "--long",
        nargs="*",
        choices=FORMATS,
        default=["bf16"],
        help="the formats that also decode at 4,096",
    )
    parser.add_argument("--peers-dir", type=Path, default=peers.DEFAULT_DIR)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--peer-repeats", type=int, help="by default, as --repeats")
    args = parser.parse_args()
    if {"llama.cpp", "vllm"} & set(args.peers):
        peers.install(args.peers_dir)
    folder, peer_repeats = peers.local_folder(args.model), args.peer_repeats or args.repeats

    names = [w.name for w in WORKLOADS]
    print(f"| tokens/s | {' | '.join(names)} |\n" + "|---" * (len(names) + 1) + "|")

    def show(label: str, rates: Rates) -> None:
        cells = (f"{rates[name]:.1f}" if rates.get(name) else "" for name in names)
        print(f"| {label} | {' | '.join(cells)} |", flush=True)

    for name in args.formats:
        long = name in args.long
        rows = verikern(folder, name, long, args.repeats)
        show(
            f"ceiling, {name}",
            {row["workload"]: row["tokens_per_second"] and row["ceiling"] for row in rows},
        )
        show(f"**verikern, {name}**", {row["workload"]: row["tokens_per_second"] for row in rows})
        if "llama.cpp" in args.peers and (kind := FORMATS[name]):
            show(f"llama.cpp, {kind}", llama_cpp(folder, args.peers_dir, kind, long, peer_repeats))
    for name, run in {"vllm": vllm, "transformers": transformers}.items():
        if name in args.peers:
            show(f"{name}, bf16", run(folder, args.peers_dir, peer_repeats))


def verikern(folder: str, weights: str, long: bool, repeats: int) -> list[dict]:
    command = [Path(sys.executable).with_name("verikern"), "bench", "--json", "--model", folder]
    command += ["--dtype", "bfloat16", "--repeats", repeats]
    command += [] if weights == "bf16" else ["--quantization", weights]
    command += [] if long else ["--max-model-len", 1024]
    result = json.loads(output_of(command))
    print(json.dumps(result), file=sys.stderr)
    return result["workloads"]


def llama_cpp(folder: str, peers_dir: Path, kind: str, long: bool, repeats: int) -> Rates:
    """With flash attention on or off, whichever is faster for the workload."""
    program = peers_dir / "llama.cpp/build/bin/llama-batched-bench"
    model = ["-m", peers.gguf(folder, peers_dir, kind), "-t", thread_count()]

    def rate(w: Workload, flash: str) -> float:
        prompts = ",".join([str(w.prompt)] * (repeats if w in SHORT else 1))
        command = [program, *model, "-fa", flash, "-c", w.seqs * (w.prompt + 256)]
        command += ["-npp", prompts, "-ntg", w.steps or 1, "-npl", w.seqs]
        lines = output_of([*command, "--output-format", "jsonl"]).splitlines()
        results = [json.loads(line) for line in lines if line.startswith("{")]
        return statistics.median(r["speed_tg" if w.steps else "speed_pp"] for r in results)

    return {w.name: max(rate(w, "on"), rate(w, "off")) for w in (WORKLOADS if long else SHORT)}


def vllm(folder: str, peers_dir: Path, repeats: int) -> Rates:
    cores = sorted(os.sched_getaffinity(0))[: thread_count()]
    settings = {
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_CPU_KVCACHE_SPACE": "2",
        "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, cores)),
        "LD_PRELOAD": f"libtcmalloc_minimal.so.4:{peers_dir / 'vllm-env/lib/libiomp5.so'}",
    }
    return python_peer(peers_dir / "vllm-env/bin/python", "vllm", folder, repeats, settings)


def transformers(folder: str, peers_dir: Path, repeats: int) -> Rates:
    settings = {"OMP_NUM_THREADS": str(thread_count())}
    return python_peer(Path(sys.executable), "transformers", folder, repeats, settings)


def python_peer(python: Path, name: str, folder: str, repeats: int, env: dict[str, str]) -> Rates:
    workloads = json.dumps([asdict(w) for w in SHORT])
    output = output_of(
        [python, peers.HERE / "python_peer.py", name, folder, workloads, repeats], env
    )
    line = next(line for line in output.splitlines() if line.startswith("RATES "))
    return dict(json.loads(line.removeprefix("RATES ")))


if __name__ == "__main__":
    main()
