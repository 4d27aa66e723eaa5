import signal
import sys
from argparse import Namespace
from pathlib import Path

from ..bench import quality
from ..engine.quantizing.quantize import opened, quantize
from . import shared

_SCORED_WINDOWS = 8


def run(args: Namespace) -> None:
    folder = Path(args.output).expanduser().absolute()
    # A kill or a closed terminal then removes the unfinished folder, as Ctrl-C does.
    stops = [one for one in (signal.SIGTERM, signal.SIGHUP) if not signal.getsignal(one)]
    for one in stops:
        signal.signal(one, signal.default_int_handler)
    try:
        quantize(args.model, folder, args.text and Path(args.text).expanduser(), args.revision)
    finally:
        for one in stops:
            signal.signal(one, signal.SIG_DFL)
    print(f"Wrote {folder}. Comparing it with {args.model}", file=sys.stderr)
    models = opened(args.model, args.revision), opened(folder)
    cut = quality.windows(models[1].prompts().tokenizer, quality.TEXT)[:_SCORED_WINDOWS]
    plain, tested = (quality.blockwise_predictions(model, cut) for model in models)
    result = quality.compare(plain, tested, cut)
    nbytes = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
    if args.json:
        shared.print_json({"model": args.model, "folder": str(folder), "bytes": nbytes, **result})
    else:
        print(f"size             {nbytes / 1e6:,.1f} MB\n{quality.figures(result)}")
