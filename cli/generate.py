from argparse import Namespace
from dataclasses import asdict

from ..engine.loading.model import Model
from ..engine.runtime.stream import Stream
from . import shared


def run(args: Namespace) -> None:
    text = "".join(shared.input_lines()) if args.prompt == "-" else args.prompt
    if not text or not (args.raw or text.strip()):
        raise ValueError("the prompt is empty")
    if args.raw and args.system:
        raise ValueError("--system needs the chat template, which --raw leaves out")
    model = Model(args.model, shared.options(args))
    prompts = model.prompts()
    params = shared.sampling_params(args, prompts.generation)
    if args.system or (prompts.template.expected and not args.raw):
        prompt = prompts.chat([*shared.opening(args), {"role": "user", "content": text}])
    else:
        prompt = prompts.prompt(text)
    engine = model.load()
    stream = Stream(engine, engine.request(prompt, params))
    if args.json:
        list(stream)
        shared.print_json(asdict(stream.output))
    else:
        shared.print_stream(stream)
    shared.report_speed(stream.output)
