"""Requests that are fed their tokens by hand, with no model."""

import functools
import json
import tempfile
from pathlib import Path

from scripted_models import save_tokenizer
from tiny_tokenizers import END, byte_level

import verikern as vk
from verikern.engine.checkpoint.source import Source
from verikern.engine.runtime.request import Request
from verikern.engine.text.chat import ChatTemplate
from verikern.engine.text.generation import Generation
from verikern.engine.text.prompts import PromptEncoder
from verikern.engine.text.tokenizer import Tokenizer
from verikern.engine.text.tokenizer_files import read_tokenizer

ASK = [{"role": "user", "content": "ok"}]
_CHAT_OPTIONS = "variables", "tools", "tool_choice", "parallel_tool_calls", "reasoning_effort"


@functools.cache
def encoder_of(family, kind=byte_level):
    with tempfile.TemporaryDirectory() as folder:
        source = Source(save_tokenizer(family, Path(folder), kind))
        tokenizer = Tokenizer(source, files := read_tokenizer(source))
    generation = Generation(frozenset([tokenizer.specials[END]]), {})
    size = files.backend.get_vocab_size()
    return PromptEncoder(tokenizer, ChatTemplate(tokenizer), generation, size, 1 << 16)


def tool(name="f", strict=False, required=None, **properties):
    required = list(properties) if required is None else required
    return tool_of({"type": "object", "properties": properties, "required": required}, name, strict)


def tool_of(parameters, name="f", strict=False):
    function = {"name": name, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": function}


def start(family, messages=ASK, **options):
    """A completion. The options are those of a chat, and sampling parameters."""
    encoder = encoder_of(family)
    chat = {name: options.pop(name) for name in _CHAT_OPTIONS if name in options}
    params = vk.SamplingParams(**{"max_tokens": 1 << 15} | options)
    return Request(encoder.chat(messages, **chat), params, encoder, 0, b"").completions[0]


def allowed(seq):
    mask = seq.matcher.mask()
    return [token for token in range(seq.row.vocab_size) if mask[token // 8] >> token % 8 & 1]


def ids_of(family, text):
    return encoder_of(family).tokenizer.encode(text, add_special_tokens=False)


def say(family, text, messages=ASK, **options):
    """The output for this text and an end token, or None if a mask ruled one of them out."""
    seq = start(family, messages, **options)
    for token in ids_of(family, text + END):
        if seq.finish_reason:
            break
        if seq.matcher and not seq.matcher.mask()[token // 8] >> token % 8 & 1:
            return None
        seq.accept(token, None)
    return seq.output()


def calls_of(output):
    return [(call.name, json.loads(call.arguments)) for call in output.tool_calls]
