"""A real call as a case of its op's record, with the inputs that the record names."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...ops.op import Arguments, Operand, Reads, Updates, Writes
from ..harness.budget import same_bits
from ..harness.record import NO_ROW, Case, Record, Tensors


class Call:
    """`kept` reads what the kernel must leave as it is, and `outputs` what it has written.

    `others` are inputs that the kernel cannot reach: weights before packing, and copies. Each
    takes the place of a kept one of its name. For an input of which the call reads only some rows,
    `touched` has a mask of those.
    """

    def __init__(
        self,
        case: Case,
        kept: Callable[[], Tensors],
        outputs: Callable[[], Tensors],
        others: Tensors | None = None,
        touched: Tensors | None = None,
    ) -> None:
        self.case, self.outputs, self.touched = case, outputs, touched or {}
        self._kept, self._before = kept, {name: t.clone() for name, t in kept().items()}
        self.inputs: Tensors = {**self._before, **(others or {})}

    def damage(self) -> str:
        """What the kernel changed that it should not have; empty if nothing."""
        return "; ".join(
            f"the input {name} was changed"
            for name, now in self._kept().items()
            if not same_bits(now, self._before[name]).all()
        )


def capture(record: Record[Any], spec: Any, arguments: Arguments, loaded: Tensors) -> Call:
    """Just before the kernel runs. Of a pool, only the rows that its indices name are copied."""
    op, arguments = record.definition, record.narrowed(arguments)
    strided = not all(arguments[name].is_contiguous() for name in op.named(arguments, Operand))
    case = replace(record.case_of(spec, {**arguments, **loaded}), strided=strided)
    rows, renumbered = _rows_of_pools(record, case, spec, arguments)

    def read(names: list[str]) -> Tensors:
        return {n: arguments[n][rows[n]] if n in rows else arguments[n] for n in names}

    written = op.named(arguments, Writes, Updates)
    kept = [n for n in op.named(arguments, Reads) if not _is_among(arguments, n, written)]
    changed = [n for n in op.named(arguments, Reads, Updates) if n not in kept]
    others = {**loaded, **{name: t.clone() for name, t in read(changed).items()}, **renumbered}
    touched = record.touched(arguments, loaded)
    return Call(case, lambda: read(kept), lambda: read(written), others, touched)


def _is_among(arguments: Arguments, name: str, others: list[str]) -> bool:
    return any(arguments[name].data_ptr() == arguments[other].data_ptr() for other in others)


def _rows_of_pools(
    record: Record[Any], case: Case, spec: Any, arguments: Arguments
) -> tuple[Tensors, Tensors]:
    """The rows in use of each pool, and the indices as they are in a pool of only those."""
    op = record.definition
    rows: dict[str, Tensor] = {}
    used = {}
    for name in op.named(arguments, Operand):
        if pool := op.operands[name].into:
            per, mask = op.operands[name].per_row(spec), record.in_use(case, arguments[name])
            own = arguments[name][mask].long() // per
            rows[pool] = torch.cat([rows.get(pool, own), own]).unique()
            used[name] = pool, per, mask
    renumbered = {}
    for name, (pool, per, mask) in used.items():
        indices = arguments[name]
        moved = torch.searchsorted(rows[pool], indices.long() // per) * per + indices % per
        renumbered[name] = moved.to(indices).where(mask, indices.where(indices < 0, NO_ROW))
    return {pool: r if len(r) else r.new_zeros(1) for pool, r in rows.items()}, renumbered
