"""Prefill and decode speed through the whole engine, sampling and detokenizing included."""

import random
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..engine.loading.model import Model
from ..engine.planning import report
from ..engine.planning.options import Options
from ..engine.runtime.engine import Engine
from ..engine.runtime.request import Request
from ..ops.checks import positive_int
from ..reference.sampling.sampling_params import SamplingParams
from . import ceilings


@dataclass(frozen=True)
class Workload:
    name: str
    seqs: int
    prompt: int
    #: Decode steps to time, after the prompt. With none, the prompt is timed.
    steps: int

    @property
    def mean_step(self) -> tuple[int, int, float]:
        """The sequences, tokens each and context of its mean timed step."""
        return self.seqs, 1 if self.steps else self.prompt, self.prompt + self.steps / 2


WORKLOADS = (
    Workload("prefill 512", 1, 512, 0),
    Workload("decode, batch 1", 1, 32, 64),
    Workload("decode, batch 16", 16, 32, 32),
    Workload("decode at 4,096", 1, 4096, 32),
)
_LONG_PROMPT = 1024  # above this, repeats carry on decoding and do not prefill again


def run(
    model: str, options: Options, repeats: int = 3, workloads: Sequence[Workload] = WORKLOADS
) -> dict[str, Any]:
    """A workload that the model's length or the cache cannot hold has no rate."""
    positive_int("repeats", repeats)
    engine = Model(
        model, replace(options, enable_prefix_caching=False, speculative_config=None)
    ).load()
    plan, measure = engine.plan, ceilings.meter(engine.plan)
    rates(engine, Workload("warm-up", 1, 1, 0), 1)
    rows, peaks = [], []
    for w in workloads:
        measured = rates(engine, w, repeats) if _fits(engine, w, repeats) else []
        # A shared host's bandwidth moves from one workload to the next.
        if limits := measure():
            peaks.append(limits)
        rows.append(
            {
                "workload": w.name,
                "tokens_per_second": statistics.median(measured) if measured else None,
                "runs": measured,
                "ceiling": limits and limits.tokens_per_second(plan, *w.mean_step),
                "bytes_per_second": limits and limits.bytes_per_second,
            }
        )
    data = report.as_data(plan)
    return {key: data[key] for key in ("model", "dtype", "weight_formats", "device", "threads")} | {
        "kv_cache_dtype": options.kv_cache_dtype,
        "kernels": sorted({op["kernel"] for op in data["ops"]}),
        "bytes_per_second": max((peak.bytes_per_second for peak in peaks), default=None),
        "flops_per_second": max((peak.flops_per_second for peak in peaks), default=None),
        "workloads": rows,
    }


def rates(engine: Engine, workload: Workload, repeats: int) -> list[float]:
    """Tokens a second in each of `repeats` runs."""
    if workload.prompt > _LONG_PROMPT:
        return _time(engine, workload, seed=0, laps=repeats)
    return [rate for seed in range(repeats) for rate in _time(engine, workload, seed, laps=1)]


def random_requests(
    engine: Engine, count: int, prompt: int, max_tokens: int | None = None, seed: int = 0
) -> list[Request]:
    """Random prompts, to be sampled: greedy sequences would converge, and share their experts."""
    rng, vocabulary = random.Random(seed), range(engine.plan.vocab_size)
    return [
        engine.request(
            engine.prompts.prompt({"prompt_token_ids": rng.choices(vocabulary, k=prompt)}),
            SamplingParams(max_tokens=max_tokens, ignore_eos=True, seed=rng.getrandbits(32)),
        )
        for _ in range(count)
    ]


def prefill(engine: Engine, requests: list[Request]) -> None:
    """Adds the requests, and steps until each has its first token."""
    engine.add(requests)
    while not all(request.metrics.first_token_time or request.finished for request in requests):
        engine.step()


def format(result: dict[str, Any]) -> str:
    precision = ", ".join([result["dtype"], *result["weight_formats"]])
    lines = [
        f"{result['model']}, {precision}, KV cache {result['kv_cache_dtype']}",
        f"{result['device']}, {result['threads']} threads, kernels: {', '.join(result['kernels'])}",
    ]
    if result["bytes_per_second"]:
        bandwidth, flops = result["bytes_per_second"] / 1e9, result["flops_per_second"] / 1e9
        lines.append(f"Ceilings: up to {bandwidth:.1f} GB/s read, {flops:.0f} GFLOP/s")
    lines += ["", f"{'':<18}{'tokens/s':>10}{'ceiling':>10}{'reached':>10}"]
    for row in result["workloads"]:
        rate, ceiling = row["tokens_per_second"], row["ceiling"]
        figures = f"{rate:>10.1f}" if rate else "  does not fit in the model's length or the cache"
        if rate and ceiling:
            figures += f"{ceiling:>10.1f}{rate / ceiling:>10.0%}"
        lines.append(f"{row['workload']:<18}{figures}")
    return "\n".join(lines)


def _fits(engine: Engine, w: Workload, repeats: int) -> bool:
    plan = engine.plan
    length = w.prompt + 1 + w.steps * (repeats if w.prompt > _LONG_PROMPT else 1)
    chunk = plan.options.max_num_batched_tokens
    return (
        length <= plan.max_model_len
        and w.seqs <= min(plan.options.max_num_seqs, chunk)
        and w.seqs * plan.cache.blocks_for(length, chunk) <= plan.num_blocks
    )


def _time(engine: Engine, workload: Workload, seed: int, laps: int) -> list[float]:
    max_tokens = None if workload.steps else 1
    requests = random_requests(engine, workload.seqs, workload.prompt, max_tokens, seed)
    start = time.perf_counter()
    prefill(engine, requests)
    measured = [] if workload.steps else [workload.prompt / (time.perf_counter() - start)]
    for _ in range(laps if workload.steps else 0):
        start = time.perf_counter()
        tokens = sum(engine.step() for _ in range(workload.steps))
        measured.append(tokens / (time.perf_counter() - start))
    engine.abort(requests)
    if any(c.finish_reason == "error" for request in requests for c in request.completions):
        raise ValueError("the model's logits were NaN, so its speed means nothing")
    return measured
