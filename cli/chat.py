import difflib
import re
import signal
import sys
from argparse import Namespace
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from itertools import islice

from ..engine.loading.model import Model
from ..engine.runtime.engine import Engine
from ..engine.runtime.stream import Stream
from ..engine.text.reply.events import ReplyEvent
from ..reference.sampling.sampling_params import SamplingParams
from ..registry import UnsupportedError
from . import keyboard, replies, shared
from .arguments import DEFAULT_MAX_TOKENS
from .conversation import Conversation
from .terminal import complain, remark

_COMMANDS = {
    "/clear": "forget the conversation",
    "/undo": "forget the last question and its answer",
    "/system": "show the system message; with text after it, replace it",
    "/help": "show this",
    "/exit": "leave; so does Ctrl-D",
}
_ALIASES = {"/?": "/help", "/quit": "/exit", "/bye": "/exit"}


def run(args: Namespace) -> None:
    model, typed = Model(shared.model_name(args), shared.options(args)), sys.stdin.isatty()
    # Whoever types can also stop an answer, and a model may think at length before it gives one.
    most = None if typed else DEFAULT_MAX_TOKENS
    params = shared.sampling_params(args, model.prompts().generation, most)
    Conversation(model.prompts(), args.system, args.reasoning_effort).prompt_for("?", None)
    engine = model.load()
    conversation = Conversation(engine.prompts, args.system, args.reasoning_effort)
    if typed:
        messages = keyboard.messages(_COMMANDS, keeps_history=args.history)
    else:
        messages = (line.removesuffix("\n") for line in shared.input_lines())
    for message in filter(str.strip, messages):
        word, *rest = message.strip().split(maxsplit=1)
        word = _ALIASES.get(word, word)
        if word == "/exit" and not rest:
            break
        if word == "/system" or (re.fullmatch(r"/[a-z]+", word) and not rest):
            _obey(conversation, word, *rest)
        else:
            with suppress(KeyboardInterrupt):  # one that lands just before or after the answer
                _answer(engine, conversation, message, params)
        if typed:
            print(file=sys.stderr)


def _obey(conversation: Conversation, command: str, text: str = "") -> None:
    if command == "/clear":
        conversation.turns.clear()
        remark("The conversation is forgotten.")
    elif command == "/undo":
        remark("The last turn is forgotten." if conversation.turns else "There is nothing to undo.")
        del conversation.turns[-1:]
    elif command == "/system" and text:
        conversation.system = text
        remark("The system message is set.")
    elif command == "/system":
        remark(conversation.system or "There is no system message. /system TEXT sets one.")
    elif command == "/help":
        for table in (_COMMANDS, keyboard.KEYS):
            rows = (f"  {name:<11}{does}\n" for name, does in table.items())
            print("".join(rows), file=sys.stderr)
        remark(f"What you type is kept in {keyboard.history_file()}.")
        remark("To keep a message out of it, start with a space. --no-history keeps nothing.")
    else:
        near = difflib.get_close_matches(command, _COMMANDS, n=1)
        hint = f"did you mean {near[0]}?" if near else "/help lists them"
        complain(f"there is no command {command}; {hint}")


def _answer(
    engine: Engine, conversation: Conversation, question: str, params: SamplingParams
) -> None:
    try:
        prompt, dropped = conversation.prompt_for(question, params.max_tokens)
        stream = Stream(engine, engine.request(prompt, params))
    except (ValueError, UnsupportedError) as error:
        complain(str(error))
        return
    if dropped:
        turns = f"{dropped} turns are" if dropped > 1 else "turn is"
        limit = engine.plan.max_model_len
        remark(f"The context of {limit:,} tokens is nearly full, so the oldest {turns} dropped.")
    try:
        with closing(stream), closing(_stopping_between_steps(stream.events())) as events:
            replies.print_reply(events)
        replies.report_speed(stream.output)
    except KeyboardInterrupt:
        print()
    if answer := stream.output.outputs[0].text:
        conversation.turns[:] = [*conversation.turns[dropped:], (question, answer)]
    else:
        remark("There was no answer, so the question is left out of the conversation.")


def _stopping_between_steps(events: Iterator[ReplyEvent]) -> Generator[ReplyEvent, None, None]:
    """Once the reply has begun, a first Ctrl-C waits for the next piece of it.

    A step that is cut short empties the prefix cache, which would slow the next answer.
    """
    yield from islice(events, 1)
    usual = signal.getsignal(signal.SIGINT)
    signal.signal(signal.SIGINT, lambda *_: signal.signal(signal.SIGINT, usual))
    try:
        for event in events:
            if signal.getsignal(signal.SIGINT) is usual:
                raise KeyboardInterrupt
            yield event
    finally:
        signal.signal(signal.SIGINT, usual)
