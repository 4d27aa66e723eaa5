"""Which of a record's cases at real sizes a kernel is given."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice

from ...registry import Kernel
from ..records import RECORDS
from .record import Case
from .runner import emulated
from .sampled import is_quantized
from .variations import within_limits


def stretched(kernel: Kernel, every_format: bool = False) -> Iterator[tuple[str, Case]]:
    """Each dimension, with its cases, brought within the kernel's limits.

    A far case runs in every format. Unless `every_format`, a large one runs in one plain dtype and
    in one quantized format, which changes from dimension to dimension. An interpreter gets none.
    """
    record = RECORDS[kernel.op]
    for dimension, case in record.far_cases().items():
        yield from ((dimension, each) for each in _taken(kernel, record.in_each_format(case)))
    if emulated(kernel):
        return
    for turn, (dimension, case) in enumerate(record.large_cases().items()):
        cases = list(record.in_each_format(case))
        plain = [each for each in cases if not is_quantized(record.spec(each))]
        quantized = deque(each for each in cases if each not in plain)
        quantized.rotate(-turn)
        for kind in (plain, quantized):
            for each in islice(_taken(kernel, kind), None if every_format else 1):
                yield dimension, each


def _taken(kernel: Kernel, cases: Iterable[Case]) -> Iterator[Case]:
    return filter(None, (within_limits(kernel, case) for case in cases))
