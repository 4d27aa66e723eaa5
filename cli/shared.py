"""What the commands have in common."""

import json
import sys
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import fields
from typing import Any

from ..engine.planning.defaults import DEFAULT_MODEL
from ..engine.planning.options import Options, check_others
from ..engine.runtime.outputs import RequestOutput
from ..engine.runtime.stream import Stream
from ..engine.text.generation import Generation
from ..reference.sampling.sampling_params import SamplingParams
from ..registry import warn_once
from .arguments import DEFAULT_MAX_TOKENS
from .terminal import harmless
from .vllm_flags import as_flag, vllm_flags


def model_name(args: Namespace) -> str:
    name: str = getattr(args, "model_tag", args.model)
    if args.model not in (name, DEFAULT_MODEL):
        warn_once(f"--model {args.model} has no effect, as {name} was named too.")
    return name


def options(args: Namespace) -> Options:
    check_others(vllm_flags(args), (), as_flag)
    chosen = given(args, Options)
    if pairs := chosen.get("op_backends"):
        if not all("=" in pair for pair in pairs):
            raise ValueError("--op-backends takes OP=BACKEND, such as experts=reference")
        chosen["op_backends"] = dict(pair.split("=", 1) for pair in pairs)
    return Options(**chosen)


def sampling_params(args: Namespace, generation: Generation) -> SamplingParams:
    chosen = given(args, SamplingParams)
    return generation.params(
        chosen, temperature=int("seed" in chosen), max_tokens=DEFAULT_MAX_TOKENS
    )


def opening(args: Namespace) -> list[dict[str, str]]:
    """The messages that a conversation starts with."""
    return [{"role": "system", "content": args.system}] if args.system else []


def input_lines() -> Iterator[str]:
    """Standard input as it arrives, less the BOM and the CRs that an editor may have saved."""
    try:
        for line in sys.stdin.buffer:
            yield line.decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError:
        raise ValueError("standard input is not UTF-8 text") from None


def print_json(data: object) -> None:
    print(json.dumps(data, indent=2))


def print_stream(stream: Stream) -> None:
    try:
        for piece in stream:
            print(harmless(piece, sys.stdout), end="", flush=True)
    finally:
        stream.close()
    print(flush=True)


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
    print(line, file=sys.stderr)


def given(args: Namespace, kind: Any) -> dict[str, Any]:
    return {field.name: getattr(args, field.name) for field in fields(kind) if field.name in args}
