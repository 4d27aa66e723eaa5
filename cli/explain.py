from argparse import Namespace

from ..engine.loading.model import Model
from ..engine.planning import report
from . import shared


def run(args: Namespace) -> None:
    plan = Model(shared.model_name(args), shared.options(args)).plan
    if args.json:
        shared.print_json(report.as_data(plan))
    else:
        print(report.as_text(plan, args.verbose))
