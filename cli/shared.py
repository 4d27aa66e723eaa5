"""What the commands have in common."""

import json
import sys
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import fields
from typing import Any

from ..engine.planning.defaults import DEFAULT_MODEL
from ..engine.planning.options import Options, check_others
from ..engine.text.generation import Generation
from ..reference.sampling.sampling_params import SamplingParams
from ..registry import warn_once
from .arguments import DEFAULT_MAX_TOKENS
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


def sampling_params(
    args: Namespace, generation: Generation, max_tokens: int | None = DEFAULT_MAX_TOKENS
) -> SamplingParams:
    chosen = given(args, SamplingParams)
    return generation.params(chosen, temperature=int("seed" in chosen), max_tokens=max_tokens)


def input_lines() -> Iterator[str]:
    """Standard input as it arrives, less the BOM and the CRs that an editor may have saved."""
    try:
        for line in sys.stdin.buffer:
            yield line.decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError:
        raise ValueError("standard input is not UTF-8 text") from None


def print_json(data: object) -> None:
    print(json.dumps(data, indent=2))


def given(args: Namespace, kind: Any) -> dict[str, Any]:
    return {field.name: getattr(args, field.name) for field in fields(kind) if field.name in args}
