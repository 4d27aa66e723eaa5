"""Times process start to the first token from a GGUF file: `verikern generate`, and llama.cpp.

llama.cpp is given the prompt's ids, so it runs no chat template. The runs alternate, after one
of each that brings the file into the page cache and Python's bytecode into its own.
"""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
from common import COMMAND
from peers.install import DEFAULT_DIR, install, output_of
from peers.llama import logits_program

from verikern.registry import thread_count


def first_output(command: list[object], given: bytes, variables: dict[str, str]) -> float:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    start = time.perf_counter()
    with subprocess.Popen(list(map(str, command)), env=os.environ | variables, **pipes) as process:
        process.stdin.write(given)
        process.stdin.close()
        process.stdout.read(1)
        seconds = time.perf_counter() - start
        process.stdout.read()
    if process.returncode:
        raise SystemExit(f"{command[0]} failed with status {process.returncode}")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--peers-dir", type=Path, default=DEFAULT_DIR)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    install(args.peers_dir, "llama.cpp")
    ours = [COMMAND, "generate", "--model", args.file, "What is a kernel?", "--max-tokens", 1]
    with tempfile.TemporaryDirectory() as bytecode:
        variables = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": bytecode}
        ids = json.loads(output_of([*ours, "--json"], variables))["prompt_token_ids"]
        theirs = [logits_program(args.peers_dir), args.file, thread_count(), len(ids), len(ids) - 1]
        runs = (ours, b"", variables), (theirs, np.array(ids, np.int32).tobytes(), {})
        _, *times = ([first_output(*run) for run in runs] for _ in range(args.repeats + 1))
    mine, peers = map(statistics.median, zip(*times, strict=True))
    print(f"first token: verikern {mine:.2f} s, llama.cpp {peers:.2f} s, {mine / peers:.1f}x")


if __name__ == "__main__":
    main()
