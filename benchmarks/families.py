"""Times int8 beside llama.cpp's Q8_0, on random weights with the shapes of newer models.

The first run makes the checkpoints, which take 25 GB, and installs llama.cpp.
Keep the machine idle.
"""

import argparse
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

import random_models
from common import table_head, table_row
from peers.install import DEFAULT_DIR, install
from peers.llama import LlamaCpp, convert_without_a_tokenizer
from peers.results import BATCH, DECODE, PREFILL

from verikern.bench import speed
from verikern.bench.speed import Workload
from verikern.engine.loading.model import Model
from verikern.engine.metrics.stats import load_of
from verikern.engine.planning.options import Options
from verikern.engine.runtime.engine import Engine

MODELS = {
    "Qwen3.5-0.8B": random_models.QWEN,
    "Gemma-4-E2B": random_models.GEMMA,
    "Granite-4.0-H-350M": random_models.GRANITE,
    "GLM-4.7-Flash-4-layers": random_models.GLM,
}
#: How many times as fast as llama.cpp each should be.
TARGETS = {
    Workload(PREFILL, 1, 512, 0): 2,
    Workload(DECODE, 1, 8, 32): 1.4,
    Workload(BATCH, 16, 8, 8): 2,
}
#: Two of a model's recurrent layers, with their MLPs and next to no vocabulary.
RECURRENT = {
    name: config
    | {"num_hidden_layers": 2, "layer_types": config["layer_types"][:2], "vocab_size": 256}
    for name, config in (("delta rule", random_models.QWEN), ("Mamba-2", random_models.GRANITE))
}
CONTEXTS, STEPS = (32, 8192), 128


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    flag = parser.add_argument
    flag("--models", nargs="*", choices=MODELS, default=MODELS)
    flag("--folder", type=Path, default=DEFAULT_DIR / "random-models", help="for the checkpoints")
    flag("--peers-dir", type=Path, default=DEFAULT_DIR)
    flag("--repeats", type=int, default=3)
    flag("--peer-repeats", type=int, help="by default, as --repeats")
    args = parser.parse_args()
    folders = {n: random_models.save(MODELS[n], args.folder / f"random-{n}") for n in args.models}
    if folders:
        install(args.peers_dir, "llama.cpp")
        for folder in folders.values():
            convert_without_a_tokenizer(folder, args.peers_dir, "Q8_0")
        print(table_head("model", "tokens/s in", "int8", "Q8_0", "ratio", "target"))
    for name, folder in folders.items():
        llama = LlamaCpp(folder, args.peers_dir, "auto", args.peer_repeats or args.repeats)
        for w, ours in rates(folder, args.repeats).items():
            theirs = llama.rate("Q8_0", w)
            ratio = f"{ours / theirs:.2f}x"
            ratio = ratio if ours / theirs >= TARGETS[w] else f"**{ratio}**"
            cells = f"{ours:.1f}", f"{theirs:.1f}", ratio, f"{TARGETS[w]}x"
            print(table_row(name, w.name, *cells), flush=True)
    print("\n" + table_head("two layers of", *(f"after {n:,} tokens" for n in CONTEXTS)))
    for name, config in RECURRENT.items():
        folder = random_models.save(config, args.folder / f"random-{config['model_type']}")
        print(table_row(name, *tokens_after_each_context(folder)))


def load(folder: str) -> Engine:
    options = Options(
        quantization="int8", enable_prefix_caching=False, max_num_seqs=16, speculative_config=None
    )
    engine = Model(folder, options).load()
    speed.rates(engine, Workload("warm-up", 1, 1, 0), 1)
    return engine


def rates(folder: str, repeats: int) -> dict[Workload, float]:
    engine = load(folder)
    return {w: statistics.median(speed.rates(engine, w, repeats)) for w in TARGETS}


def tokens_after_each_context(folder: str) -> Iterator[str]:
    """The time of a decode step, and the cache that the sequence holds. The contexts take turns."""
    seconds: dict[Engine, list[float]] = {load(folder): [] for _ in CONTEXTS}
    for engine, context in zip(seconds, CONTEXTS, strict=True):
        speed.prefill(engine, speed.random_requests(engine, 1, context))
    for _ in range(STEPS):
        for engine, times in seconds.items():
            start = time.perf_counter()
            engine.step()
            times.append(time.perf_counter() - start)
    for engine, times in seconds.items():
        held = load_of(engine.scheduler).kv_usage * engine.plan.kv_bytes
        yield f"{1000 * statistics.median(times):.2f} ms, {held / 2**20:.1f} MiB"


if __name__ == "__main__":
    main()
