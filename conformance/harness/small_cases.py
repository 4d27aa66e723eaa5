"""The calls that the self-check makes, so that the oracle judges them too."""

import functools
from collections.abc import Callable

from ...ops.catalog import CPU
from ...ops.op import Bound
from ..records import RECORDS
from ..shadow import Shadow, watch
from ..shadow.calls import Call
from ..shadow.report import Site
from .sampled import format_of

#: As the pattern of `--case`, it chooses these.
SELF_CHECK = "self-check"


class _Collector(Shadow):
    def __init__(self) -> None:
        super().__init__()
        self.started = True
        self.calls: list[Call] = []

    def check(self, site: Site, bound: Bound, describe: Callable[[], Call]) -> None:
        self.calls.append(describe())
        bound()


@functools.cache
def small_calls(name: str) -> list[Call]:
    """The op's small case, once in each format that its record has."""
    record, collector = RECORDS[name], _Collector()
    op, specs = record.definition, [record.spec(case) for case in record.cases()]
    for spec in {format_of(spec): spec for spec in specs}.values():
        small = op.stand_ins(spec)[-1]
        op.run_small_case(watch(op.kernel, small, SELF_CHECK, collector), small, CPU)
    return collector.calls
