"""What conformance needs to know about an op."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import Tensor

from ...ops.interfaces import Bound
from ...registry import Spec
from .budget import Expected
from .buffers import Buffers
from .case_ids import case_id, parse_case

Tensors = Mapping[str, Tensor]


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
    #: Whether its kernels bind calls, which on a GPU can then be captured in a graph.
    bound: ClassVar[bool] = True

    @abstractmethod
    def cases(self) -> Iterable[C]: ...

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
        return (case,)

    @abstractmethod
    def spec(self, case: C) -> Spec: ...

    @abstractmethod
    def inputs(self, case: C, rng: torch.Generator) -> Tensors:
        """CPU tensors, with weights as they are before packing."""

    @abstractmethod
    def bind(self, kernel: Any, case: C, inputs: Tensors, buffers: Buffers) -> Bound:
        """Loads the weights, and binds the call to tensors that all come from `buffers`."""

    @abstractmethod
    def expected(self, case: C, inputs: Tensors) -> Mapping[str, Expected]:
        """The oracle: what each output, by its name in `buffers`, should be."""

    def at_near_ties(
        self, case: C, inputs: Tensors, outputs: Tensors, expected: Mapping[str, Expected]
    ) -> Mapping[str, Expected]:
        """`expected`, following `outputs` in each choice that was too close to call."""
        return expected

    def parse(self, text: str) -> C:
        """The case with this id, whether or not it is among `cases`."""
        return parse_case(type(next(iter(self.cases()))), text)

    def parts(self, case: C, inputs: Tensors) -> Iterator[tuple[Tensors, slice]]:
        """Smaller calls, each with the output rows that an invariant kernel must repeat exactly."""
        tokens = len(inputs[self.per_token[0]]) if self.per_token else 0
        if tokens > 1:
            for rows in (slice(0, 1), slice(tokens - 1, tokens), slice(1, tokens // 2 + 2)):
                yield {**inputs, **{name: inputs[name][rows] for name in self.per_token}}, rows
