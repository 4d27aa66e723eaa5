"""Decode speed at 4,096 tokens of context with each KV format, as a ratio to an unquantized cache.

The engines are loaded together and take turns step by step, so that they meet the same machine.
"""

import argparse
import random
import statistics
import time

from verikern.engine.loading.model import Model
from verikern.engine.planning.defaults import DEFAULT_MODEL
from verikern.engine.planning.options import Options
from verikern.engine.runtime.engine import Engine
from verikern.reference.sampling.sampling_params import SamplingParams

CONTEXT, STEPS = 4096, 96


def prefilled(model: str, kv_cache_dtype: str, quantization: str | None) -> Engine:
    options = Options(
        quantization=quantization, kv_cache_dtype=kv_cache_dtype, max_model_len=CONTEXT + STEPS + 2
    )
    engine = Model(model, options).load()
    ids = random.Random(0).choices(range(engine.plan.vocab_size), k=CONTEXT)
    params = SamplingParams(max_tokens=None, ignore_eos=True, seed=0)
    request = engine.request(engine.prompts.prompt({"prompt_token_ids": ids}), params)
    engine.add([request])
    while not request.metrics.first_token_time:
        engine.step()
    return engine


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", default=["fp8", "turboquant_k8v4"])
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--quantization")
    args = parser.parse_args()
    engines = {
        name: prefilled(args.model, name, args.quantization) for name in ("auto", *args.formats)
    }
    seconds: dict[str, list[float]] = {name: [] for name in engines}
    for _ in range(STEPS):
        for name, engine in engines.items():
            start = time.perf_counter()
            engine.step()
            seconds[name].append(time.perf_counter() - start)
    rates = {name: 1 / statistics.median(times) for name, times in seconds.items()}
    print("| format | tokens/s | against auto |\n|---|---|---|")
    for name, rate in rates.items():
        print(f"| {name} | {rate:.1f} | {rate / rates['auto']:.2f}x |")


if __name__ == "__main__":
    main()
