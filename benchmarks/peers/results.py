"""What a comparison with the peers measured, and its file."""

import json
import sys
from dataclasses import asdict, dataclass, field
from pathlib import Path

from verikern.bench.speed import WORKLOADS

VERSION = 2
OURS, LLAMA = "verikern", "llama.cpp"
PREFILL, DECODE, BATCH, LONG = (w.name for w in WORKLOADS)
#: Our weight formats, and llama.cpp's type of the same size.
FORMATS = {"bf16": "BF16", "int8": "Q8_0", "int4": "Q4_0", "fp8": None, "mxfp4": None}
#: What `verikern quantize` wrote.
CALIBRATED = "calibrated"
#: GGUF files that both engines run, and those that are made with an importance matrix.
FILES, WEIGHTED = ("Q8_0", "Q4_K_M", "IQ4_XS"), ("Q4_K_M", "IQ4_XS")

#: Tokens a second, by workload.
Rates = dict[str, float]


@dataclass(frozen=True)
class Row:
    engine: str
    #: One of FORMATS, CALIBRATED, or a GGUF type.
    weights: str
    rates: Rates
    #: For ours, all that `verikern bench --json` gives: each run, the ceilings and the kernels.
    details: dict | None = None
    #: From our bf16.
    kl: float | None = None

    @property
    def label(self) -> str:
        return f"{self.engine}, {self.weights}"


@dataclass(frozen=True)
class Results:
    model: str
    backend: str
    cpu: str
    threads: int
    rows: list[Row] = field(default_factory=list)

    def save(self, path: Path) -> None:
        text = json.dumps({"version": VERSION} | asdict(self), indent=1)
        path.write_text(text + "\n", encoding="utf-8")


def load(path: Path) -> Results:
    try:
        data = json.loads(path.read_bytes())
        if (version := data.pop("version")) != VERSION:
            raise ValueError(f"its version is {version}, and only {VERSION} can be read")
        return Results(**data | {"rows": [Row(**row) for row in data["rows"]]})
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        sys.exit(f"{path} is not a file from `run.py --save`: {error}")
