from argparse import Namespace

from ..engine import report
from ..engine.model import Model
from . import shared


def run(args: Namespace) -> None:
    plan = Model(args.model, shared.options(args)).plan
    if args.json:
        shared.print_json(report.as_data(plan))
    else:
        print(report.as_text(plan))
