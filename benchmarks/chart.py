"""Draws the README's chart from a file of `run.py --quality --save`. It needs the `dev` extra."""

import argparse
import sys
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from peers.results import BATCH, DECODE, LLAMA, OURS, PREFILL, WEIGHTED, Results, Row, load

TITLES = {
    PREFILL: "Prefill, 512 tokens",
    DECODE: "Decode, 1 request",
    BATCH: "Decode, 16 requests",
}
# There is no background, and each of these stands out from both a white and a black page.
INK, COLORS = "#737c87", {OURS: "#2f81f7", LLAMA: "#d9822b"}
STYLE = {"font.size": 10, "svg.hashsalt": "verikern"} | dict.fromkeys(
    ("text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"), INK
)
#: Where a label may go, in points from its marker, and how it is aligned there.
PLACES = (
    (0, 6, "center", "bottom"),
    (7, 0, "left", "center"),
    (0, -7, "center", "top"),
    (-7, 0, "right", "center"),
)


def draw(results: Results) -> Figure:
    """A panel for each workload, with speed upwards and the distance from bf16 to the right."""
    rows = [row for row in results.rows if row.kl]
    columns = [column for column in TITLES if rows and all(column in row.rates for row in rows)]
    if not columns:
        sys.exit("there is nothing to draw: no row has both a speed and a KL")
    figure = Figure((10.5, 4.2), layout="constrained")
    panels = figure.subplots(1, len(columns), squeeze=False)[0]
    kls = [row.kl for row in rows]
    for panel, column in zip(panels, columns, strict=True):
        for engine, color in COLORS.items():
            own = [(row.kl, row.rates[column]) for row in rows if row.engine == engine]
            panel.scatter([x for x, _ in own], [y for _, y in own], color=color, label=engine)
        panel.set_title(TITLES[column], loc="left", fontsize="medium", fontweight="bold")
        top = 1.15 * max(row.rates[column] for row in rows)
        panel.set(xscale="log", xlim=(min(kls) / 2, max(kls) * 2.5), ylim=(0, top))
        panel.xaxis.set_major_formatter("{x:g}")
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("tokens a second")
    panels[0].legend(frameon=False, loc="upper left", handletextpad=0)
    where = f"{Path(results.model).name}, {results.threads} threads of {results.cpu}"
    where += "" if results.backend == "auto" else f", {results.backend}"
    note = "KL from bf16, so further left is better. * Made with an importance matrix."
    figure.supxlabel(f"{note}\n{where}", fontsize="small")
    figure.draw_without_rendering()
    for panel, column in zip(panels, columns, strict=True):
        label(panel, rows, column)
    return figure


def label(panel: Axes, rows: list[Row], column: str) -> None:
    """Names each marker, in the first place that covers no other name or marker."""
    points = [(row.kl, row.rates[column]) for row in rows]
    markers, taken = panel.transData.transform(points), []
    for row, point in zip(rows, points, strict=True):
        name = row.weights + "*" * (row.weights in WEIGHTED)
        text = panel.annotate(name, point, (0, 0), textcoords="offset points", fontsize="x-small")
        for x, y, across, up in PLACES:
            text.set(position=(x, y), ha=across, va=up, color=COLORS[row.engine])
            box = text.get_window_extent()
            if not box.count_overlaps(taken) and not box.padded(3).count_contains(markers):
                break
        taken.append(box)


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
