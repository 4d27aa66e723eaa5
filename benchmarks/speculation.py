"""Generation with speculation on and off. Times are from the first token to the last.

The two engines take turns: the one that has generated less steps next.
"""

import statistics
import textwrap

from common import model_parser, seconds_of, table_head, table_row

import verikern as vk
from verikern.bench import speed
from verikern.bench.quality import TEXT
from verikern.engine.loading.model import Model
from verikern.engine.planning.options import Options
from verikern.engine.runtime.engine import Engine

CODE = textwrap.dedent('''
    def merge_intervals(items):
        """Joins the intervals that overlap, and returns them in order."""
        if not items:
            return []
        ordered = sorted(items, key=lambda pair: pair[0])
        merged = [list(ordered[0])]
        for start, end in ordered[1:]:
            if start <= merged[-1][1]:
                merged[-1][1] = max(merged[-1][1], end)
            else:
                merged.append([start, end])
        return [tuple(pair) for pair in merged]


    def total_length(items):
        """The length that at least one of the intervals covers."""
        return sum(end - start for start, end in merge_intervals(items))
''')
PASSAGE = " ".join(TEXT.read_text(encoding="utf-8").split()[20:160])
TOPICS = (
    "tides bread glaciers chess bees bridges ink sleep maps salt clocks kites wool owls tea rain"
)
STRING = {"type": "string"}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": about,
            "parameters": {"type": "object", "properties": own, "required": list(own)},
        },
    }
    for name, about, own in [
        (
            "get_current_weather",
            "The weather in a city",
            {"city_name": STRING, "temperature_unit": {"enum": ["celsius", "fahrenheit"]}},
        ),
        (
            "send_email",
            "Sends an email",
            {"recipient_address": STRING, "subject": STRING, "body": STRING},
        ),
    ]
]
#: Each has its target, the requests that run together, and the arguments of `chat`.
WORKLOADS = {
    "edit code": (
        2,
        [f"Rename `items` to `spans`, and give only the whole new code.\n```python{CODE}```"],
        {},
    ),
    "edit a passage": (
        2,
        [f"Repeat this passage exactly, but write Sam in place of Tom.\n\n{PASSAGE}"],
        {},
    ),
    "a short tool call": (
        1.3,
        ["What is the weather in San Francisco, in celsius?"],
        {"tools": TOOLS},
    ),
    "a long tool call": (
        1.3,
        [
            "Email the team at team@example.com with the subject 'Release moved to Friday' "
            "and the body 'The build failed overnight, so the release now goes out "
            "on Friday at noon.'"
        ],
        {"tools": TOOLS},
    ),
    "free prose": (0.97, ["Write a short story about a lighthouse keeper."], {}),
    "batch 16": (0.97, [f"Write a few paragraphs about {topic}." for topic in TOPICS.split()], {}),
}


def timed(
    engines: list[Engine], questions: list[str], arguments: dict
) -> list[tuple[float, list[list[int]]]]:
    """Each engine's seconds and tokens."""
    params = vk.SamplingParams(temperature=0, max_tokens=64 if len(questions) > 1 else 200)
    chats = [[{"role": "user", "content": question}] for question in questions]
    seqs, seconds = {}, dict.fromkeys(engines, 0.0)
    for engine in engines:
        requests = [engine.request(engine.prompts.chat(c, **arguments), params) for c in chats]
        speed.prefill(engine, requests)
        seqs[engine] = [request.completions[0] for request in requests]
    while late := [engine for engine in engines if engine.scheduler.running]:
        engine = min(late, key=lambda one: sum(len(seq.tokens) for seq in seqs[one]))
        seconds[engine] += seconds_of(engine.step)
    return [(seconds[e], [seq.tokens[seq.prompt_length :] for seq in seqs[e]]) for e in engines]


def main() -> None:
    parser = model_parser(__doc__)
    parser.add_argument("--quantization", default="int8")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    engines = [
        Model(args.model, Options(quantization=args.quantization, speculative_config=config)).load()
        for config in (None, "auto")
    ]
    print(table_head("request", "tokens", "off, tokens/s", "on", "ratio", "target"))
    for name, (target, *request) in WORKLOADS.items():
        runs = [timed(engines, *request) for _ in range(args.repeats)]
        if any(off[1] != on[1] for off, on in runs):
            raise SystemExit(f"speculation changed the tokens of {name}")
        tokens = sum(len(ids) - 1 for ids in runs[0][0][1])
        off, on = (tokens / statistics.median(run[i][0] for run in runs) for i in range(2))
        ratio = statistics.median(run[0][0] / run[1][0] for run in runs)
        cells = str(tokens), f"{off:.1f}", f"{on:.1f}", f"{ratio:.2f}x", f"{target}x"
        print(table_row(name, *cells), flush=True)


if __name__ == "__main__":
    main()
