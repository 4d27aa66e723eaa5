"""A stream's longest gap while another call's long prompt arrives, and that prompt's time.

It is compared with steps of the full `max_num_batched_tokens`. The two engines take turns: the one
that has read less of the prompt steps next.
"""

from dataclasses import dataclass, field

from common import model_parser, seconds_of, table_head, table_row

from verikern.bench import speed
from verikern.engine.loading.model import Model
from verikern.engine.planning.options import Options
from verikern.engine.runtime.engine import Engine
from verikern.engine.runtime.request import Request


@dataclass
class Run:
    engine: Engine
    prompt: Request
    #: Each step gives the stream one token.
    gaps: list[float] = field(default_factory=list)


def started(model: str, options: Options, tokens: int, paced: bool) -> Run:
    engine = Model(model, options).load()
    if not paced:
        engine.scheduler._pace = None
    speed.prefill(engine, speed.random_requests(engine, 1, 32))
    engine.add(prompts := speed.random_requests(engine, 1, tokens, seed=1))
    return Run(engine, *prompts)


def main() -> None:
    parser = model_parser(__doc__)
    parser.add_argument("--quantization", default="int8")
    parser.add_argument("--prompt-tokens", type=int, default=8192)
    args = parser.parse_args()
    options = Options(quantization=args.quantization, max_model_len=args.prompt_tokens + 1)
    whole, paced = runs = [
        started(args.model, options, args.prompt_tokens, p) for p in (False, True)
    ]
    while late := [run for run in runs if not run.prompt.metrics.first_token_time]:
        run = min(late, key=lambda run: run.prompt.completions[0].computed)
        run.gaps.append(seconds_of(run.engine.step))
    print(table_head("steps", "longest gap, s", "the prompt, s", "the stream's tokens"))
    for name, run in (("full", whole), ("paced", paced)):
        print(table_row(name, f"{max(run.gaps):.2f}", f"{sum(run.gaps):.1f}", str(len(run.gaps))))
    gap, total = max(whole.gaps) / max(paced.gaps), sum(paced.gaps) / sum(whole.gaps)
    print(table_row("ratio", f"1/{gap:.1f} (target 1/6)", f"{total:.2f}x (target 1.25x)", ""))


if __name__ == "__main__":
    main()
