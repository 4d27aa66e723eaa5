"""Decode speed at 4,096 tokens of context with each KV format, as a ratio to an unquantized cache.

The engines are loaded together and take turns step by step, so that they meet the same machine.
"""

import statistics
import time

from common import model_parser, table_head

from verikern.bench import speed
from verikern.engine.loading.model import Model
from verikern.engine.planning.options import Options
from verikern.engine.runtime.engine import Engine

CONTEXT, STEPS = 4096, 96


def prefilled(model: str, kv_cache_dtype: str, quantization: str | None) -> Engine:
    options = Options(
        speculative_config=None,
        quantization=quantization,
        kv_cache_dtype=kv_cache_dtype,
        max_model_len=CONTEXT + STEPS + 2,
    )
    engine = Model(model, options).load()
    speed.prefill(engine, speed.random_requests(engine, 1, CONTEXT))
    return engine


def main() -> None:
    parser = model_parser(__doc__, quantization=True)
    parser.add_argument("formats", nargs="*", default=["fp8", "turboquant_k8v4"])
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
    print(table_head("format", "tokens/s", "against auto"))
    for name, rate in rates.items():
        print(f"| {name} | {rate:.1f} | {rate / rates['auto']:.2f}x |")


if __name__ == "__main__":
    main()
