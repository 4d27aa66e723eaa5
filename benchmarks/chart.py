"""Draws the README's chart from a file of `run.py --save`. It needs the `dev` extra."""

import argparse
import sys
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from peers.results import BATCH, DECODE, FORMATS, OURS, PREFILL, Results, load

TITLES = {
    PREFILL: "Prefill, 512 tokens",
    DECODE: "Decode, 1 request",
    BATCH: "Decode, 16 requests",
}
# There is no background, and each of these stands out from both a white and a black page.
INK, OUR_COLOR, PEER_COLOR = "#737c87", "#2f81f7", "#9aa3ad"
GROUP_GAP = 0.6
STYLE = {"font.size": 11, "text.color": INK, "svg.hashsalt": "verikern"}


def draw(results: Results) -> Figure:
    """A panel for each workload, and a group of bars for each format that a peer has too."""
    formats = [w for w in FORMATS if sum(row.weights == w for row in results.rows) > 1]
    rows = [row for w in formats for row in results.rows if row.weights == w]
    columns = [column for column in TITLES if rows and all(column in row.rates for row in rows)]
    if not columns:
        sys.exit("there is nothing to draw: no workload was run by both verikern and a peer")
    places = [index + GROUP_GAP * formats.index(row.weights) for index, row in enumerate(rows)]
    figure = Figure((9, 1.1 + 0.27 * places[-1]), layout="constrained")
    panels = figure.subplots(1, len(columns), sharey=True, squeeze=False)[0]
    colors = [OUR_COLOR if row.engine == OURS else PEER_COLOR for row in rows]
    for panel, column in zip(panels, columns, strict=True):
        rates = [row.rates[column] for row in rows]
        bars = panel.barh(places, rates, height=0.78, color=colors)
        texts = panel.bar_label(bars, fmt=lambda rate: f"{rate:,.{int(rate < 100)}f}", padding=4)
        panel.set_title(TITLES[column], loc="left", fontsize="medium", fontweight="bold")
        panel.set(xticks=[], xlim=(0, 1.25 * max(rates)), ylim=(places[-1] + 0.6, -0.6))
        panel.set_yticks(places, [row.label for row in rows], color=INK)
        panel.tick_params(length=0, pad=6)
        panel.set_frame_on(False)
        for each in (texts, panel.get_yticklabels()):
            for row, text in zip(rows, each, strict=False):
                if row.engine == OURS:
                    text.set(color=OUR_COLOR, fontweight="bold")
    where = f"{results.threads} threads of {results.cpu}"
    where += "" if results.backend == "auto" else f", {results.backend}"
    figure.supxlabel(f"Tokens a second: {Path(results.model).name}, {where}", fontsize="small")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    default = Path(__file__).resolve().parents[1] / "docs/speed.svg"
    parser.add_argument("--output", type=Path, default=default, help="SVG or PNG")
    args = parser.parse_args()
    with matplotlib.rc_context(STYLE):
        draw(load(args.results)).savefig(args.output, transparent=True, metadata={"Date": None})


if __name__ == "__main__":
    main()
