"""Runs verikern and its peers on the same cores, one after another, and prints the comparison.

The peers are installed under --peers-dir on first use, which takes a while. Keep the machine idle.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

from huggingface_hub import snapshot_download

from verikern.bench.speed import WORKLOADS, Workload
from verikern.engine.defaults import DEFAULT_MODEL
from verikern.registry import thread_count

HERE = Path(__file__).resolve().parent
PEERS = ("llama.cpp", "vllm", "transformers")
SHORT = [w for w in WORKLOADS if w.prompt <= 512]  # the long prompt is left to llama.cpp

Rates = dict[str, float]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--peers-dir", type=Path, default=Path.home() / ".cache/verikern-peers")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    if {"llama.cpp", "vllm"} & set(args.peers):
        subprocess.run([HERE / "install_peers.sh", args.peers_dir], check=True, stdout=sys.stderr)
    folder = args.model
    if not Path(folder).is_dir():
        folder = snapshot_download(folder, allow_patterns=["*.json", "*.safetensors", "*.txt"])

    ours = verikern(folder, args.repeats)
    runners = {"llama.cpp": llama_cpp, "vllm": vllm, "transformers": transformers}
    peers = {}
    for name in args.peers:
        peers[name] = runners[name](folder, args.peers_dir, args.repeats)
        print(name, peers[name], file=sys.stderr)
    print_table(ours, peers)


def verikern(folder: str, repeats: int) -> Rates:
    command = [Path(sys.executable).with_name("verikern"), "bench", "--json", "--model", folder]
    flags = ["--dtype", "bfloat16", "--repeats", repeats]
    result = json.loads(output_of([*command, *flags]))
    print(json.dumps(result), file=sys.stderr)
    return {row["workload"]: row["tokens_per_second"] for row in result["workloads"]}


def llama_cpp(folder: str, peers_dir: Path, repeats: int) -> Rates:
    """In BF16, with flash attention on or off, whichever is faster for the workload."""
    gguf = peers_dir / f"{Path(folder).name}-bf16.gguf"
    if not gguf.exists():
        convert = peers_dir / "llama-env/bin/python", peers_dir / "llama.cpp/convert_hf_to_gguf.py"
        partial = gguf.with_suffix(".partial")
        output_of([*convert, folder, "--outtype", "bf16", "--outfile", partial])
        partial.rename(gguf)

    def rate(w: Workload, flash: str) -> float:
        runs = repeats if w in SHORT else 1
        command = [peers_dir / "llama.cpp/build/bin/llama-batched-bench", "-m", gguf, "-fa", flash]
        command += [
            "-t",
            thread_count(),
            "-c",
            w.seqs * (w.prompt + 256),
            "--output-format",
            "jsonl",
        ]
        command += ["-npp", ",".join([str(w.prompt)] * runs), "-ntg", w.steps or 1, "-npl", w.seqs]
        results = [json.loads(x) for x in output_of(command).splitlines() if x.startswith("{")]
        return statistics.median(r["speed_tg" if w.steps else "speed_pp"] for r in results)

    return {w.name: max(rate(w, "on"), rate(w, "off")) for w in WORKLOADS}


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
    output = output_of([python, HERE / "python_peer.py", name, folder, workloads, repeats], env)
    line = next(line for line in output.splitlines() if line.startswith("RATES "))
    return dict(json.loads(line.removeprefix("RATES ")))


def output_of(command: list[object], env: dict[str, str] | None = None) -> str:
    words = list(map(str, command))
    result = subprocess.run(words, env=os.environ | (env or {}), capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{words[0]} failed:\n{result.stdout[-2000:]}{result.stderr[-4000:]}")
    return result.stdout


def print_table(ours: Rates, peers: dict[str, Rates]) -> None:
    names = [w.name for w in WORKLOADS]
    print("| tokens/s |", " | ".join(names), "|")
    print("|---" * (len(names) + 1) + "|")
    for label, rates in ({"verikern": ours} | peers).items():
        print(
            f"| {label} |",
            " | ".join(f"{rates[n]:.1f}" if rates.get(n) else "" for n in names),
            "|",
        )
    best = {n: max((rates.get(n, 0) for rates in peers.values()), default=0) for n in names}
    ratios = (f"{ours[n] / best[n]:.2f}x" if best[n] and ours[n] else "" for n in names)
    print("| verikern / best peer |", " | ".join(ratios), "|")


if __name__ == "__main__":
    main()
