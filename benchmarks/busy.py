"""Speed beside busy processes: the engine's own threads, and each fixed number of torch's.

The settings take turns of about a second, so that they meet the same machine.
"""

import contextlib
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from unittest import mock

import torch
from common import model_parser, table_head, table_row

from verikern.bench import speed
from verikern.engine.loading.model import Model
from verikern.engine.planning.options import Options
from verikern.engine.runtime import engine as engine_module
from verikern.engine.runtime.engine import Engine
from verikern.registry import thread_count

TARGET = 0.9
WORKLOADS = speed.Workload("decode", 1, 1, 40), speed.Workload("prefill", 1, 192, 0)


@contextlib.contextmanager
def neighbours(count: int) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while 1: 0"]))
            stack.callback(process.kill)
        yield


@contextlib.contextmanager
def torchs_threads(count: int) -> Iterator[None]:
    """A step then waits for each of them in every job, as OpenMP does."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    with mock.patch.object(engine_module, "own_team", contextlib.nullcontext):
        yield
    torch.set_num_threads(before)


def rates(engine: Engine, workload: speed.Workload, counts: list[int], turns: int) -> list[float]:
    """With each of `counts`, and then by default."""
    seconds = Counter[int]()
    for _ in range(turns):
        for count in (*counts, 0):
            with torchs_threads(count) if count else contextlib.nullcontext():
                seconds[count] += 1 / speed.rates(engine, workload, 1)[0]
    return [turns / total for total in seconds.values()]


def main() -> None:
    parser = model_parser(__doc__)
    parser.add_argument("--quantization", default="int8")
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--neighbours", type=int, nargs="+", default=[0, 1, 2])
    args = parser.parse_args()
    options = Options(
        quantization=args.quantization, speculative_config=None, enable_prefix_caching=False
    )
    engine, most = Model(args.model, options).load(), thread_count()
    counts = sorted({1, *(max(1, most - busy) for busy in (0, *args.neighbours))})
    rates(engine, WORKLOADS[0], counts, 1)
    fixed = (f"{count} of torch's" for count in counts)
    print(table_head("busy processes", "tokens/s in", *fixed, "default", "against the best"))
    for busy in args.neighbours:
        with neighbours(busy):
            for workload in WORKLOADS:
                *others, own = rates(engine, workload, counts, args.turns)
                cells = *(f"{rate:.1f}" for rate in (*others, own)), f"{own / max(others):.0%}"
                print(table_row(str(busy), workload.name, *cells), flush=True)
    before = time.process_time()
    time.sleep(2)
    print(f"\nTarget: {TARGET:.0%}. Idle for 2 s, it used {time.process_time() - before:.3f} s.")


if __name__ == "__main__":
    main()
