"""Decoding speed under a JSON schema, beside free decoding's. The target is 90% of it."""

import statistics
import time

from common import model_parser, seconds_of, table_head, table_row, time_calls

from verikern.engine.loading.model import Model
from verikern.engine.planning.options import Options
from verikern.engine.runtime.engine import Engine
from verikern.engine.text.matcher import Matcher
from verikern.reference.sampling.sampling_params import SamplingParams
from verikern.reference.sampling.structured_outputs import StructuredOutputsParams

BATCHES = 1, 16
PERSON = {
    "name": {"type": "string"},
    "born": {"type": "integer", "minimum": 1000, "maximum": 2100},
    "field": {"enum": ["science", "art", "politics"]},
    "alive": {"type": "boolean"},
    "known_for": {"type": "string", "maxLength": 120},
}
ITEM = {"type": "object", "properties": PERSON, "required": [*PERSON]}
#: No reply reaches its end, so the batch stays full.
SCHEMA = {"type": "array", "items": ITEM | {"additionalProperties": False}, "minItems": 1000}
PROMPT = "Famous people, as a JSON array with name, born, field, alive and known_for:\n"


def decode_seconds(
    engine: Engine, batch: int, steps: int, seed: int, constraint: StructuredOutputsParams | None
) -> float:
    params = SamplingParams(
        n=batch, seed=seed, max_tokens=None, ignore_eos=True, structured_outputs=constraint
    )
    request = engine.request(engine.prompts.prompt(PROMPT), params)
    engine.add([request])
    while not all(completion.row.output for completion in request.completions):
        engine.step()
    start = time.perf_counter()
    tokens = sum(engine.step() for _ in range(steps))
    seconds = time.perf_counter() - start
    engine.abort([request])
    if tokens != batch * steps:
        raise RuntimeError("the batch did not stay full")
    return seconds


def main() -> None:
    parser = model_parser(__doc__, quantization=True)
    parser.add_argument("--steps", type=int, default=96)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    engine = Model(
        args.model, Options(quantization=args.quantization, speculative_config=None)
    ).load()
    constraint, grammars = StructuredOutputsParams(json=SCHEMA), engine.prompts.grammars
    for what, work in (
        ("indexing the vocabulary", grammars.vocabulary),
        ("compiling the schema", lambda: grammars.of(constraint)),
    ):
        print(f"{what}: {seconds_of(work) * 1e3:.0f} ms")
    masks = time_calls(Matcher, "mask")
    print(table_head("batch", "free, tokens/s", "constrained", "share", "a mask, µs", "slowest"))
    for batch in BATCHES:
        decode_seconds(engine, batch, 4, 0, None)  # binds the step's calls
        masks.clear()
        pairs = [
            [decode_seconds(engine, batch, args.steps, seed, each) for each in (None, constraint)]
            for seed in range(args.repeats)
        ]
        free, held = (statistics.median(seconds) for seconds in zip(*pairs, strict=True))
        speeds = (f"{batch * args.steps / seconds:.1f}" for seconds in (free, held))
        costs = (f"{summary(masks) * 1e6:.0f}" for summary in (statistics.mean, max))
        print(table_row(str(batch), *speeds, f"{free / held:.1%}", *costs))


if __name__ == "__main__":
    main()
