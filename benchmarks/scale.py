"""The engine at ten times the usual size: memory over a long prompt, and the cost of scheduling.

`scheduling` runs the scheduler with no model, and takes seconds. `memory` computes the whole
prompt, which takes minutes.
"""

import random
import statistics
import time
from collections.abc import Callable

import psutil
from common import model_parser, table_head, table_row

from verikern.bench.speed import random_requests
from verikern.engine.cache.retention import BLOCK_SIZE, Pages
from verikern.engine.cache.sequences import Cache, Sequence
from verikern.engine.loading.model import Model
from verikern.engine.planning.defaults import DEFAULT_BATCHED_TOKENS, DEFAULT_SEQS
from verikern.engine.planning.options import Options
from verikern.engine.runtime.scheduler import Scheduler

MIB = 2**20
OUTPUT_TOKENS = 32
REPORTS = 8
QUEUES = 200, 2000
STEPS, ROUNDS = 100, 15
REQUESTS = 6000  # more than those steps finish, with the longer queue


def memory(model: str, quantization: str | None, length: int) -> None:
    options = Options(
        quantization=quantization, speculative_config=None, max_model_len=length + OUTPUT_TOKENS
    )
    engine = Model(model, options).load()
    plan, process = engine.plan, psutil.Process()
    (request,) = random_requests(engine, 1, length, OUTPUT_TOKENS)
    seq, start = request.completions[0], time.perf_counter()
    engine.add([request])
    print(table_head("tokens", "seconds", "resident, MiB", "weights", "KV in use", "the rest"))
    # The first chunk, even shares of the prompt, and the last step before the blocks are freed.
    ends = [1, *(length * i // REPORTS for i in range(1, REPORTS + 1)), length + OUTPUT_TOKENS - 2]
    for end in ends:
        if seq.computed >= end:
            continue
        while seq.computed < end:
            engine.step()
            if request.finished:
                raise SystemExit(f"the request ended early: {seq.finish_reason}")
        resident, weights = process.memory_info().rss, plan.weight_bytes
        kv = len(engine.scheduler.cache.pool.holders) * plan.cache.block_bytes
        sizes = (f"{n / MIB:,.0f}" for n in (resident, weights, kv, resident - weights - kv))
        seconds = time.perf_counter() - start
        print(table_row(f"{seq.computed:,}", f"{seconds:.0f}", *sizes), flush=True)


def scheduling() -> None:
    steps = {queued: _queue(queued) for queued in QUEUES}
    # The sizes take turns, and the first round only fills the batch.
    rounds = [
        {n: sum(step() for _ in range(STEPS)) for n, step in steps.items()}
        for _ in range(ROUNDS + 1)
    ]
    costs = {n: statistics.median(each[n] for each in rounds[1:]) / STEPS for n in QUEUES}
    print(table_head("queued requests", "scheduling, µs of CPU a step", "ratio"))
    for queued, cost in costs.items():
        print(f"| {queued:,} | {cost * 1e6:.0f} | {cost / costs[QUEUES[0]]:.2f}x |")


def _queue(queued: int) -> Callable[[], float]:
    """A step of a full batch, which returns its CPU seconds. Arrivals keep the queue's length."""
    rng, cache = random.Random(0), Cache(4096, BLOCK_SIZE, [Pages()], prefix_caching=True)
    scheduler = Scheduler(cache, DEFAULT_BATCHED_TOKENS, DEFAULT_SEQS)
    # All are made first, or those of the shorter queue would still be in the CPU's caches.
    seqs = [Sequence(rng.choices(range(50_000), k=rng.randint(32, 512))) for _ in range(REQUESTS)]
    lengths, arrivals = {seq: len(seq.tokens) + rng.randint(16, 128) for seq in seqs}, iter(seqs)

    def step() -> float:
        while len(scheduler.waiting) < queued:
            scheduler.add([next(arrivals)])
        start = time.thread_time()
        for seq, count in scheduler.schedule().items():
            cache.commit(seq, count)
            if seq.computed == len(seq.tokens):
                seq.tokens.append(0)
                if len(seq.tokens) == lengths[seq]:
                    scheduler.remove(seq)
        return time.thread_time() - start

    return step


def main() -> None:
    parser = model_parser(__doc__, quantization=True)
    parser.add_argument("what", nargs="?", choices=("scheduling", "memory"), help="default: both")
    parser.add_argument("--prompt-tokens", type=int, default=40_000)
    args = parser.parse_args()
    if args.what != "memory":
        scheduling()
    if args.what != "scheduling":
        print()
        memory(args.model, args.quantization, args.prompt_tokens)


if __name__ == "__main__":
    main()
