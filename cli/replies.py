"""A reply as it arrives: the answer on stdout, and the reasoning and the rates on stderr."""

import shutil
import sys
from collections.abc import Iterable
from itertools import chain, groupby
from typing import TextIO

from ..engine.runtime.outputs import RequestOutput
from ..engine.text.reply.events import AnswerText, ReasoningText, ReplyEvent
from .terminal import harmless, remark
from .wrapping import wrapped


def print_reply(events: Iterable[ReplyEvent]) -> None:
    texts = (event for event in events if isinstance(event, AnswerText | ReasoningText))
    for kind, run in groupby(texts, key=type):
        pieces = (event.text for event in run)
        if kind is ReasoningText:
            for piece in _shown(chain(["Thinking: "], pieces, ["\n\n"]), sys.stderr):
                remark(piece, end="")
        else:
            for piece in _shown(pieces, sys.stdout):
                print(piece, end="", flush=True)
    print(flush=True)


def _shown(pieces: Iterable[str], stream: TextIO) -> Iterable[str]:
    if not stream.isatty():
        return pieces
    return wrapped((harmless(one, stream) for one in pieces), shutil.get_terminal_size().columns)


def report_speed(output: RequestOutput) -> None:
    """Prints the rates on stderr, and raises if the request failed."""
    completion, times = output.outputs[0], output.metrics
    if completion.finish_reason == "error" or not (
        times.first_token_time and times.last_token_time
    ):
        raise ValueError("generation failed: the logits were NaN, or every token was ruled out")
    prompt, generated = len(output.prompt_token_ids), len(completion.token_ids)
    rate = (prompt - output.num_cached_tokens) / (times.first_token_time - times.arrival_time)
    line = f"prompt: {prompt} tokens, {rate:.1f} tokens/s; output: {generated} tokens"
    if generated > 1:
        line += (
            f", {(generated - 1) / (times.last_token_time - times.first_token_time):.1f} tokens/s"
        )
    if completion.finish_reason == "length":
        line += "; cut off by --max-tokens or --max-model-len"
    remark(line)
