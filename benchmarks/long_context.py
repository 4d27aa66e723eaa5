"""Prefill and decode in long contexts with each KV format, as ratios to an unquantized cache.

The engines are loaded together and take turns step by step, so that they meet the same machine.
Each prompt goes on from the one before, which is in the prefix cache, and its time includes that's.
"""

import statistics

from common import model_parser, seconds_of, table_head, table_row

from verikern.bench import speed
from verikern.engine.loading.model import Model
from verikern.engine.planning.options import Options

STEPS = 96


def main() -> None:
    parser = model_parser(__doc__)
    parser.add_argument("formats", nargs="*", default=["int8", "turboquant_4bit_nc"])
    parser.add_argument("--quantization", default="int8")
    parser.add_argument("--contexts", type=int, nargs="+", default=[8192, 16384])
    args = parser.parse_args()
    shared = {"quantization": args.quantization, "max_model_len": max(args.contexts) + STEPS + 2}
    engines = {
        name: Model(
            args.model, Options(speculative_config=None, kv_cache_dtype=name, **shared)
        ).load()
        for name in ("auto", *args.formats)
    }
    prefills = dict.fromkeys(engines, 0.0)
    print(table_head("format", "context", "prefill, tokens/s", "ratio", "decode", "ratio"))
    for context in sorted(args.contexts):
        requests = {name: speed.random_requests(e, 1, context) for name, e in engines.items()}
        for name, engine in engines.items():
            engine.add(requests[name])
        while late := [n for n, (one,) in requests.items() if not one.metrics.first_token_time]:
            for name in late:
                prefills[name] += seconds_of(engines[name].step)
        rounds = [{name: seconds_of(e.step) for name, e in engines.items()} for _ in range(STEPS)]
        for name, engine in engines.items():
            engine.abort(requests[name])
            step = statistics.median(one[name] for one in rounds)
            ratio = statistics.median(one["auto"] / one[name] for one in rounds)
            prefill = f"{context / prefills[name]:.1f}", f"{prefills['auto'] / prefills[name]:.2f}x"
            cells = f"{context:,}", *prefill, f"{1 / step:.1f}", f"{ratio:.2f}x"
            print(table_row(name, *cells), flush=True)


if __name__ == "__main__":
    main()
