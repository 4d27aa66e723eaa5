from argparse import Namespace
from dataclasses import fields
from pathlib import Path
from typing import Any

from ..bench import kv, moe, quality, sampler, speed
from ..engine.planning.options import Options
from ..ops.checks import usable_device
from ..registry import warn_once
from . import shared
from .arguments import parser
from .vllm_flags import as_flag

_OF_A_MODEL = {"model", *(field.name for field in fields(Options))}
#: The flags that each benchmark reads.
_READ = {
    "speed": {"repeats", *_OF_A_MODEL},
    "quality": {"text", "baseline", *_OF_A_MODEL},
    "moe": {"device", "backend", "dtype", "quantization"},
    "sampler": {"device", "backend"},
    "kv": {"device"},
}


def run(args: Namespace) -> None:
    _warn_of_unread_flags(args)
    result: Any
    if args.what == "speed":
        result = speed.run(args.model, shared.options(args), args.repeats)
        text = speed.format(result)
    elif args.what == "quality":
        if args.baseline and "revision" in args:
            raise ValueError("--revision cannot name a revision of both the model and --baseline")
        source = Path(args.text or quality.TEXT)
        result = quality.run(args.model, shared.options(args), source, args.baseline)
        text = quality.format(result)
    elif args.what == "moe":
        result = moe.run(shared.options(args))
        text = moe.format(result)
    else:
        name = Options(device=getattr(args, "device", "auto")).device
        device = usable_device("cpu" if name == "auto" else name)
        if args.what == "sampler":
            result = sampler.run(device, getattr(args, "backend", "auto"))
            text = sampler.format(result)
        else:
            result = kv.run(device)
            text = kv.format(result)
    if args.json:
        shared.print_json(result)
    else:
        print(text)


def _warn_of_unread_flags(args: Namespace) -> None:
    defaults = vars(parser().parse_args(["bench", args.what]))
    for name, value in vars(args).items():
        if name not in {"json", *_READ[args.what]} and value != defaults.get(name):
            warn_once(f"{as_flag(name)} has no effect on `bench {args.what}`.")
