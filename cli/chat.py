import sys
from argparse import Namespace

from ..engine.loading.model import Model
from ..engine.runtime.stream import Stream
from . import shared
from .terminal import complain


def run(args: Namespace) -> None:
    model = Model(shared.model_name(args), shared.options(args))
    params = shared.sampling_params(args, model.prompts().generation)
    model.prompts().chat([*shared.opening(args), {"role": "user", "content": "?"}])
    engine = model.load()
    print("Ctrl-C stops an answer, /clear starts afresh, and /exit leaves.", file=sys.stderr)
    history = shared.opening(args)
    while (line := _ask()) is not None and line.strip() != "/exit":
        if line.strip() == "/clear":
            history = shared.opening(args)
        elif line.strip():
            asked = [*history, {"role": "user", "content": line}]
            try:
                stream = Stream(engine, engine.request(engine.prompts.chat(asked), params))
            except ValueError as error:
                complain(f"{error}; /clear forgets the conversation")
                continue
            try:
                shared.print_stream(stream)
                shared.report_speed(stream.output)
            except KeyboardInterrupt:
                print()
            history = [*asked, {"role": "assistant", "content": stream.output.outputs[0].text}]


def _ask() -> str | None:
    if sys.stdin.isatty():
        print("> ", end="", file=sys.stderr, flush=True)
    line = next(shared.input_lines(), None)
    return line and line.removesuffix("\n")
