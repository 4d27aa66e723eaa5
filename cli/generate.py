from argparse import Namespace
from contextlib import closing
from dataclasses import asdict

from ..engine.loading.model import Model
from ..engine.runtime.stream import Stream
from . import replies, shared
from .conversation import Conversation
from .garbage import uncollected


def run(args: Namespace) -> None:
    text = "".join(shared.input_lines()) if args.prompt == "-" else args.prompt
    if not text or not (args.raw or text.strip()):
        raise ValueError("the prompt is empty")
    for_a_chat = "--system" if args.system else args.reasoning_effort and "--reasoning-effort"
    if args.raw and for_a_chat:
        raise ValueError(f"{for_a_chat} needs the chat template, which --raw leaves out")
    with uncollected():
        model = Model(args.model, shared.options(args))
        prompts = model.prompts()
        params = shared.sampling_params(args, prompts.generation)
        if for_a_chat or (prompts.template.expected and not args.raw):
            prompt, _ = Conversation(prompts, args.system, args.reasoning_effort).prompt_for(
                text, None
            )
        else:
            prompt = prompts.prompt(text)
    engine = model.load()
    stream = Stream(engine, engine.request(prompt, params))
    if args.json:
        list(stream)
        shared.print_json(asdict(stream.output))
    else:
        with closing(stream):
            replies.print_reply(stream.events())
    replies.report_speed(stream.output)
