"""Runs verikern and its peers on the same cores, one after another, and prints the comparison.

The peers are installed under --peers-dir on first use, which takes a while. Keep the machine idle.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import targets
from common import model_parser, table_head, table_row
from peers.install import DEFAULT_DIR, install, local_folder
from peers.llama import LlamaCpp
from peers.python_engines import transformers, vllm
from peers.results import FORMATS, OURS, Rates, Results, Row

from verikern.bench import speed
from verikern.bench.speed import WORKLOADS, Workload
from verikern.engine.planning.options import Options
from verikern.ops.catalog import describe
from verikern.registry import thread_count

PEERS = ("llama.cpp", "vllm", "transformers")
COLUMNS = dict(zip(("prefill", "decode", "batch", "long"), WORKLOADS, strict=True))
LONG = COLUMNS["long"]


def arguments() -> argparse.Namespace:
    parser = model_parser(__doc__)
    flag = parser.add_argument
    flag("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    flag("--peers", nargs="*", choices=PEERS, help="by default, all that suit the backend")
    flag("--columns", nargs="+", choices=COLUMNS, default=COLUMNS)
    flag("--long", nargs="*", choices=FORMATS, default=["int8"], help="the long column's formats")
    flag("--backend", choices=("auto", "avx2"), default="auto", help="ours, and llama.cpp's")
    flag("--save", type=Path, metavar="FILE", help="as JSON, for chart.py and targets.py")
    flag("--peers-dir", type=Path, default=DEFAULT_DIR)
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
        print(table_row(label, *cells), flush=True)

    for row in measure(args, chosen):
        if not results.rows:
            print(table_head("tokens/s", *names))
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
    folder, short = local_folder(args.model), [w for w in chosen if w != LONG]
    llama = None
    if "llama.cpp" in args.peers:
        llama = LlamaCpp(folder, args.peers_dir, args.backend, args.peer_repeats)
    if "vllm" in args.peers:
        install(args.peers_dir, "vllm")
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


if __name__ == "__main__":
    main()
