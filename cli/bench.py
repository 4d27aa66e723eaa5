from argparse import Namespace
from pathlib import Path

from ..bench import quality, speed
from . import shared


def run(args: Namespace) -> None:
    options = shared.options(args)
    if args.what == "speed":
        result = speed.run(args.model, options, args.repeats)
        text = speed.format(result)
    else:
        result = quality.run(args.model, options, Path(args.text) if args.text else quality.TEXT)
        text = quality.format(result)
    if args.json:
        shared.print_json(result)
    else:
        print(text)
