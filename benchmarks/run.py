"""Runs verikern and its peers on the same cores, one after another, and prints the comparison.

The peers are installed under --peers-dir on first use, which takes a while. Keep the machine idle.
"""

import argparse
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import targets
from common import model_parser, table_head, table_row
from peers.install import DEFAULT_DIR, install, local_folder
from peers.llama import LlamaCpp, gguf, predictions
from peers.python_engines import transformers, vllm
from peers.results import CALIBRATED, FILES, FORMATS, LLAMA, OURS, Rates, Results, Row
from torch import Tensor

from verikern.bench import quality, speed
from verikern.bench.speed import WORKLOADS, Workload
from verikern.engine.loading.model import Model
from verikern.engine.planning.options import Options
from verikern.ops.catalog import describe
from verikern.registry import thread_count

PEERS = ("llama.cpp", "vllm", "transformers")
COLUMNS = dict(zip(("prefill", "decode", "batch", "long"), WORKLOADS, strict=True))
LONG = COLUMNS["long"]
WINDOWS = 8  # of text, for the KL


def arguments() -> argparse.Namespace:
    parser = model_parser(__doc__)
    flag = parser.add_argument
    flag("--formats", nargs="*", choices=FORMATS, default=FORMATS)
    flag("--files", nargs="*", choices=FILES, default=[], help="GGUF files that both engines run")
    flag("--calibrated", metavar="FOLDER", help="what `verikern quantize` made of the model")
    flag("--quality", action="store_true", help="also each quantized row's KL, for the chart")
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

    def show(label: str, rates: Rates, kl: float | None = None) -> None:
        cells = (f"{rates[name]:.1f}" if rates.get(name) else "" for name in names)
        print(table_row(label, "" if kl is None else f"{kl:.4f}", *cells), flush=True)

    for row in measure(args, chosen):
        if not results.rows:
            print(table_head("tokens/s", "KL", *names))
        results.rows.append(row)
        if row.details:
            ceilings = {w["workload"]: w["ceiling"] for w in row.details["workloads"]}
            show(f"ceiling, {row.weights}", ceilings)
        show(f"**{row.label}**" if row.engine == OURS else row.label, row.rates, row.kl)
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
    judge = Judge(folder) if args.quality else None

    def ours(model: str, weights: str, workloads: list[Workload]) -> Row:
        quantization = weights if weights in FORMATS and weights != "bf16" else None
        options = Options(dtype="bfloat16", backend=args.backend, quantization=quantization)
        details = speed.run(model, options, args.repeats, workloads)
        del details["model"]  # a path on this machine
        rates = {row["workload"]: row["tokens_per_second"] for row in details["workloads"]}
        kl = judge.kl(judge.predictions(model, options)) if judge and weights != "bf16" else None
        return Row(OURS, weights, {name: rate for name, rate in rates.items() if rate}, details, kl)

    def theirs(kind: str | None, workloads: list[Workload]) -> Iterator[Row]:
        if llama and kind and kind not in done:
            done.add(kind)
            rates, kl = {w.name: llama.rate(kind, w) for w in workloads}, None
            if judge and kind != "BF16":
                path = gguf(folder, args.peers_dir, kind)
                kl = judge.kl(predictions(path, args.peers_dir, judge.cut))
            yield Row(LLAMA, kind, rates, kl=kl)

    done: set[str] = set()
    for weights in args.formats:
        if workloads := chosen if weights in args.long else short:
            yield ours(folder, weights, workloads)
            yield from theirs(FORMATS[weights], workloads)
    if args.calibrated and short:
        yield ours(args.calibrated, CALIBRATED, short)
    for kind in args.files if short else ():
        install(args.peers_dir, "llama.cpp")
        yield ours(str(gguf(folder, args.peers_dir, kind)), kind, short)
        yield from theirs(kind, short)
    if "vllm" in args.peers and short:
        yield Row("vLLM", "bf16", vllm(folder, args.peers_dir, short, args.peer_repeats))
    if "transformers" in args.peers and short:
        yield Row("transformers", "bf16", transformers(folder, short, args.peer_repeats))


class Judge:
    """Measures how far predictions are from our bf16's."""

    def __init__(self, folder: str) -> None:
        self.cut = quality.windows(Model(folder, Options()).prompts().tokenizer, quality.TEXT)[
            :WINDOWS
        ]
        self._baseline = list(self.predictions(folder, Options(dtype="bfloat16")))

    def predictions(self, model: str, options: Options) -> Iterator[Tensor]:
        options = replace(options, max_model_len=quality.WINDOW, enable_prefix_caching=False)
        return quality.predictions(Model(model, options).load(), self.cut)

    def kl(self, tested: Iterable[Tensor]) -> float:
        return quality.compare(self._baseline, tested, self.cut)["kl"]


if __name__ == "__main__":
    main()
