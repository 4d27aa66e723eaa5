from argparse import Namespace
from pathlib import Path
from typing import Any

from ..bench import kv, moe, quality, sampler, speed
from ..ops.checks import usable_device
from . import shared


def run(args: Namespace) -> None:
    result: Any
    if args.what == "speed":
        result = speed.run(args.model, shared.options(args), args.repeats)
        text = speed.format(result)
    elif args.what == "quality":
        source = Path(args.text or quality.TEXT)
        result = quality.run(args.model, shared.options(args), source, args.baseline)
        text = quality.format(result)
    elif args.what == "moe":
        result = moe.run(shared.options(args))
        text = moe.format(result)
    else:
        name = getattr(args, "device", "auto")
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
