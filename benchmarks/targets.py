"""Prints the ratios in a file from `run.py --save`, beside the project's targets for them."""

import argparse
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from common import table_head
from peers.results import BATCH, DECODE, FILES, FORMATS, LLAMA, LONG, OURS, PREFILL, Results, load

from verikern.engine.planning.defaults import DEFAULT_MODEL

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

Peers = list[tuple[str, str]]

_LLAMA: dict[str, Peers] = {name: [(LLAMA, kind)] for name, kind in FORMATS.items() if kind}
_BF16_PEERS = [*_LLAMA["bf16"], ("vLLM", "bf16"), ("transformers", "bf16")]
_ALL_PEERS = [*_BF16_PEERS, *_LLAMA["int8"], *_LLAMA["int4"]]


@dataclass(frozen=True)
class Target:
    weights: str
    column: str
    ratio: float
    #: The ratio is to the fastest of these.
    peers: Peers


_BY_MODEL = {
    DEFAULT_MODEL: [
        Target("bf16", PREFILL, 1.2, _BF16_PEERS),
        Target("bf16", DECODE, 1.05, _BF16_PEERS),
        Target("bf16", BATCH, 1.4, _BF16_PEERS),
        Target("int8", PREFILL, 2, _ALL_PEERS),
        Target("int8", DECODE, 1.5, _LLAMA["int8"]),
        Target("int8", BATCH, 2.2, _ALL_PEERS),
        Target("int8", LONG, 3.5, _LLAMA["int8"]),
        Target("int4", PREFILL, 4, _LLAMA["int4"]),
        Target("int4", DECODE, 1.4, _LLAMA["int4"]),
        Target("int4", BATCH, 2.8, _LLAMA["int4"]),
        *(Target("mxfp4", column, 0.85, [(OURS, "int4")]) for column in (PREFILL, DECODE, BATCH)),
        *(
            Target(kind, column, ratio, [(LLAMA, kind)])
            for kind in FILES
            for column, ratio in ((PREFILL, 2.2), (DECODE, 1.35), (BATCH, 2.2))
        ),
    ],
    SMALL_MODEL: [Target("bf16", column, 1, _LLAMA["bf16"]) for column in (DECODE, BATCH)],
}
_AVX2 = [
    Target(weights, column, 1, peers)
    for weights, peers in _LLAMA.items()
    for column in (PREFILL, DECODE, BATCH, LONG)
]


def table(results: Results) -> str:
    """Empty if no target applies to what was run."""
    lines = list(_lines(results))
    head = table_head("weights", "column", "against", "ratio", "target", "met")
    return "\n".join([head, *lines] if lines else [])


def _lines(results: Results) -> Iterator[str]:
    rates = {(row.engine, row.weights): row.rates for row in results.rows}
    for t in _AVX2 if results.backend == "avx2" else _BY_MODEL.get(results.model, []):
        column = {key: row[t.column] for key, row in rates.items() if t.column in row}
        run = [peer for peer in t.peers if peer in column]
        if run and (OURS, t.weights) in column:
            best = max(run, key=column.__getitem__)
            ratio, against = column[OURS, t.weights] / column[best], ", ".join(best)
            if absent := [", ".join(peer) for peer in t.peers if peer not in run]:
                against += f" (not run: {'; '.join(absent)})"
            met = "yes" if ratio >= t.ratio else "**no**"
            yield f"| {t.weights} | {t.column} | {against} | {ratio:.2f}x | {t.ratio}x | {met} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    print(table(load(parser.parse_args().results)) or "No target applies to what was run.")


if __name__ == "__main__":
    main()
