"""What conformance needs to know about an op."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import Tensor

from ...ops.catalog import CPU
from ...ops.definitions import DEFINITIONS
from ...ops.op import Arguments, Bound, Op, Reads, Updates
from ...registry import Spec
from .budget import Expected
from .buffers import Buffers
from .case_ids import case_id, parse_case

Tensors = Mapping[str, Tensor]
#: Stands for an index into a pool that the call must not follow.
NO_ROW = 2**31 - 1


@dataclass(frozen=True, kw_only=True)
class Case:
    """One call, as plain data. Its fields give its id, and its id seeds its inputs."""

    #: Whether tensors start one element off alignment and, where they may, have gaps between rows.
    strided: bool = False
    #: Whether rows that may be strided lie so far apart that the last one's offset overflows int32.
    spread: bool = False

    @property
    def id(self) -> str:
        return case_id(self)

    def generator(self) -> torch.Generator:
        return torch.Generator().manual_seed(zlib.crc32(self.id.encode()))


C = TypeVar("C", bound=Case)


class Record(ABC, Generic[C]):
    """An op's cases, oracle and error budget. Every kernel of the op is held to the same record."""

    op: ClassVar[str]
    #: The inputs that have a row for each token.
    per_token: ClassVar[tuple[str, ...]] = ()
    #: The fields that put a case in each dtype and format.
    formats: ClassVar[Sequence[Mapping[str, Any]]] = ({},)

    @property
    def definition(self) -> Op:
        return DEFINITIONS[self.op]

    @abstractmethod
    def cases(self) -> Iterable[C]: ...

    def essential_cases(self) -> Iterable[C]:
        """More cases, which even a sample has all of: each alone shows some kind of fault."""
        return ()

    def slow_cases(self) -> Iterable[C]:
        """The long tail, which the quick run leaves out."""
        return ()

    @abstractmethod
    def large_cases(self) -> Mapping[str, C]:
        """For each dimension, a case that has the size of real models in it, and is else small."""

    def far_cases(self) -> Mapping[str, C]:
        """For each index or offset, a small case in which it is as large as in real models."""
        return {}

    def in_each_format(self, case: C) -> Iterable[C]:
        """One of those, in each dtype and format; the most usual first."""
        return (replace(case, **fields) for fields in self.formats)

    @abstractmethod
    def spec(self, case: C) -> Spec: ...

    @abstractmethod
    def inputs(self, case: C, rng: torch.Generator) -> Tensors:
        """CPU tensors, by their names in the signature, and weights as they are before packing."""

    def validate(self, case: C, inputs: Tensors) -> None:
        """Raises `ValueError` unless the inputs fit the op's signature."""
        names = self.definition.named(inputs, Reads, Updates)
        self.definition.checked(self.spec(case), CPU, **{name: inputs[name] for name in names})

    def bind(self, kernel: Any, case: C, inputs: Tensors, buffers: Buffers) -> Bound:
        """Loads any weights, and binds the call to tensors that all come from `buffers`."""
        return self.bind_with(kernel, case, inputs, buffers)

    def bind_with(
        self, kernel: Any, case: C, inputs: Tensors, buffers: Buffers, /, **given: object
    ) -> Bound:
        """Binds the arguments `given`, and for the rest the inputs and new outputs."""
        op, spec, first = self.definition, self.spec(case), self.first_row(case)
        pools = {operand.into for operand in op.operands.values()}
        for name in (name for name in op.named(inputs, Reads, Updates) if name not in given):
            operand, contents = op.operands[name], inputs[name]
            if operand.into:
                real = (contents >= 0) & (contents != NO_ROW)
                contents = contents + real.to(contents) * (first * operand.per_row(spec))
            place = buffers.updated if isinstance(operand, Updates) else buffers.input
            given[name] = place(name, contents, rows=operand.strided, first=first * (name in pools))
        for name, shape, dtype in list(op.missing_outputs(spec, given)):
            given[name] = buffers.output(name, shape, dtype, rows=op.operands[name].strided)
        bound: Bound = kernel.bind(*op.in_order(given))
        return bound

    def first_row(self, case: C) -> int:
        """How many rows of a pool lie before those among the inputs. They take no memory."""
        return 0

    @abstractmethod
    def expected(self, case: C, inputs: Tensors) -> Mapping[str, Expected]:
        """The oracle: what each output, by its name in `buffers`, should be."""

    def at_near_ties(
        self, case: C, inputs: Tensors, outputs: Tensors, expected: Mapping[str, Expected]
    ) -> Mapping[str, Expected]:
        """`expected`, following `outputs` in each choice that was too close to call."""
        return expected

    @abstractmethod
    def case_of(self, spec: Any, call: Arguments) -> C:
        """The case of a real call, from its arguments and weights by name."""

    def narrowed(self, call: Arguments) -> Arguments:
        """The part of a real call that is checked, as views of its tensors."""
        return call

    def in_use(self, case: C, indices: Tensor) -> Tensor:
        """A mask of the indices into a pool that a real call follows."""
        return indices >= 0

    def touched(self, call: Arguments, loaded: Tensors) -> Tensors:
        """For each input of which a real call reads a few rows, a mask of the rows to save."""
        return {}

    def parse(self, text: str) -> C:
        """The case with this id, whether or not it is among `cases`."""
        return parse_case(type(next(iter(self.cases()))), text)

    def parts(self, case: C, inputs: Tensors) -> Iterator[tuple[Tensors, slice]]:
        """Smaller calls, each with the output rows that an invariant kernel must repeat exactly."""
        tokens = len(inputs[self.per_token[0]]) if self.per_token else 0
        if tokens > 1:
            names = [name for name in self.per_token if name in inputs]
            for rows in (slice(0, 1), slice(tokens - 1, tokens), slice(1, tokens // 2 + 2)):
                yield {**inputs, **{name: inputs[name][rows] for name in names}}, rows
