"""Decode speed at batch 1 in each weight format, as a share of the ceiling.

A shared host's bandwidth moves, so one reading can be far off either way. The formats take turns
for many rounds, and each rate is set against the ceiling measured right after it.
"""

from collections.abc import Callable, Mapping, Sequence
from statistics import median
from typing import NamedTuple

from common import model_parser, table_head, table_row
from peers.results import DECODE

from verikern.bench import ceilings, speed
from verikern.engine.loading.model import Model
from verikern.engine.planning.options import Options

#: For the formats that no peer has.
TARGETS = {"fp8": 0.7, "mxfp4": 0.7}
ROUNDS, REPEATS = 21, 3
WORKLOAD = next(w for w in speed.WORKLOADS if w.name == DECODE)


class Reading(NamedTuple):
    rate: float
    ceiling: float
    bytes_per_second: float


def reader(model: str, quantization: str) -> Callable[[], Reading]:
    options = Options(
        device="cpu",
        quantization=quantization,
        max_model_len=WORKLOAD.prompt + WORKLOAD.steps + 2,
        enable_prefix_caching=False,
    )
    engine = Model(model, options).load()
    measure = ceilings.meter(engine.plan)

    def read() -> Reading:
        rate = median(speed.rates(engine, WORKLOAD, REPEATS))
        if not (limits := measure()):
            raise SystemExit("the ceiling needs the C++ kernels; `verikern info` says what runs")
        ceiling = limits.tokens_per_second(engine.plan, *WORKLOAD.mean_step)
        return Reading(rate, ceiling, limits.bytes_per_second)

    return read


def table(readings: Mapping[str, Sequence[Reading]]) -> str:
    lines = [table_head("weights", "tokens/s", "GB/s", "share", "range", "target", "met")]
    for name, rounds in readings.items():
        shares = [r.rate / r.ceiling for r in rounds]
        share, target = median(shares), TARGETS.get(name)
        cells = [
            name,
            f"{median(r.rate for r in rounds):.1f}",
            f"{median(r.bytes_per_second for r in rounds) / 1e9:.0f}",
            f"{share:.1%}",
            f"{min(shares):.0%} to {max(shares):.0%}",
            *((f"{target:.0%}", "yes" if share >= target else "**no**") if target else ("", "")),
        ]
        lines.append(table_row(*cells))
    return "\n".join(lines)


def main() -> None:
    parser = model_parser(__doc__)
    parser.add_argument("formats", nargs="*", default=["int8", "int4", *TARGETS])
    args = parser.parse_args()
    readers = {name: reader(args.model, name) for name in args.formats}
    readings: dict[str, list[Reading]] = {name: [] for name in readers}
    for _ in range(ROUNDS):
        for name, read in readers.items():
            readings[name].append(read())
    print(table(readings))


if __name__ == "__main__":
    main()
