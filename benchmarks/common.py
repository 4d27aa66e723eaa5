"""What the scripts share: their usual flags, and the Markdown tables that they print."""

import argparse
import sys
from pathlib import Path

from verikern.engine.planning.defaults import DEFAULT_MODEL

COMMAND = str(Path(sys.executable).with_name("verikern"))


def model_parser(description: str | None, quantization: bool = False) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    if quantization:
        parser.add_argument("--quantization")
    return parser


def table_head(*titles: str) -> str:
    return f"{table_row(*titles)}\n{'|---' * len(titles)}|"


def table_row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"
