"""What blocks are built from. A part is some parameters, the kernels that take them, and a cost."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ...ops.op import Bound
from ...reference.formats.weight_formats import Weight, WeightFormat, row_bytes
from ...reference.ops.activation import Activation, ClampedSwiGLU
from ...reference.ops.experts import ExpertsSpec, UngatedExpertsSpec
from ...reference.ops.head_linear import HeadLinearSpec
from ...reference.ops.linear import LinearSpec
from ...reference.ops.rms_norm import RmsNormSpec
from ...registry import Spec, UnsupportedError
from .param import Formats, Param
from .rotary import Rotary, RotaryTable


class Reader(Protocol):
    """Gives this rank's share of a parameter, in the format that was planned for it."""

    device: torch.device
    dtype: torch.dtype

    def vector(self, param: Param) -> Tensor:
        """In fp32, on the device."""

    def matrix(self, param: Param) -> Weight: ...

    def converted(self, param: Param, matrix: Tensor) -> Weight:
        """A matrix that was made from the parameter's values, in its format."""

    def slabs(self, param: Param) -> Iterator[tuple[int, Weight]]:
        """(first row, rows), so that a large matrix is never in memory twice."""

    def table(self, rotary: Rotary) -> RotaryTable:
        """One that blocks share, and that is filled before each step."""


class Work(NamedTuple):
    """Only matrix products count, and only their weights' bytes."""

    flops_a_token: int = 0
    nbytes: int = 0
    #: The chance that a token does not read any one of those bytes.
    passed_over: float = 0
    #: What the kernel allocates for itself.
    scratch_a_token: int = 0


class Part:
    def params(self) -> Sequence[Param]:
        return ()

    def specs(self, formats: Formats, dtype: torch.dtype) -> list[Spec]:
        return []

    def load(self, kernels: list[Any], read: Reader) -> Any:
        """What the block's `bind` gets for this part. `kernels` were made for its specs."""
        raise NotImplementedError

    def work(self, formats: Formats, dtype: torch.dtype) -> Work:
        return Work()


def bytes_of(params: Sequence[Param], formats: Formats, dtype: torch.dtype) -> int:
    shapes = ((formats[param.key], param.own_shape) for param in params)
    return sum(math.prod(s[:-1]) * row_bytes(format, dtype, s[-1]) for format, s in shapes)


@dataclass(frozen=True)
class Weightless(Part):
    """Loads as the kernel."""

    spec: Spec
    #: The bytes that the kernel allocates for itself.
    scratch_a_token: int = 0

    def specs(self, formats: Formats, dtype: torch.dtype) -> list[Spec]:
        return [self.spec]

    def load(self, kernels: list[Any], read: Reader) -> Any:
        return kernels[0]

    def work(self, formats: Formats, dtype: torch.dtype) -> Work:
        return Work(scratch_a_token=self.scratch_a_token)


@dataclass(frozen=True)
class Values(Part):
    """Loads as an fp32 tensor."""

    param: Param
    #: Whether it becomes a matrix with its first dimension last.
    transposed: bool = False

    def params(self) -> Sequence[Param]:
        return (self.param,)

    def load(self, kernels: list[Any], read: Reader) -> Tensor:
        values = read.vector(self.param)
        return values.flatten(1).T.contiguous() if self.transposed else values


@dataclass(frozen=True)
class Number(Part):
    """Loads as a float."""

    param: Param

    def params(self) -> Sequence[Param]:
        return (self.param,)

    def load(self, kernels: list[Any], read: Reader) -> float:
        return float(read.vector(self.param))


@dataclass(frozen=True)
class Table(Part):
    """Loads as a matrix in the activations' dtype, to look rows up in."""

    param: Param

    def params(self) -> Sequence[Param]:
        return (self.param,)

    def load(self, kernels: list[Any], read: Reader) -> Tensor:
        table = torch.empty(self.param.own_shape, dtype=read.dtype, device=read.device)
        for first, rows in read.slabs(self.param):
            assert isinstance(rows, Tensor)
            table[first : first + len(rows)] = rows
        return table


@dataclass(frozen=True)
class Angles(Part):
    """Loads as RoPE's table."""

    rotary: Rotary

    def load(self, kernels: list[Any], read: Reader) -> RotaryTable:
        return read.table(self.rotary)


@dataclass(frozen=True)
class Norm(Part):
    weight: Param
    eps: float
    #: Added to the stored weights.
    offset: float = 0

    def params(self) -> Sequence[Param]:
        return (self.weight,)

    def specs(self, formats: Formats, dtype: torch.dtype) -> list[Spec]:
        return [RmsNormSpec(self.weight.size, self.eps, dtype)]

    def load(self, kernels: list[Any], read: Reader) -> "LoadedNorm":
        return LoadedNorm(kernels[0], read.vector(self.weight).add_(self.offset))


class BareNorm(Weightless):
    """A norm that has no weights."""

    spec: RmsNormSpec

    def load(self, kernels: list[Any], read: Reader) -> "LoadedNorm":
        ones = torch.ones(self.spec.width, dtype=torch.float32, device=read.device)
        return LoadedNorm(kernels[0], ones)


class LoadedNorm(NamedTuple):
    kernel: Any
    weight: Tensor

    def bind(
        self, x: Tensor, out: Tensor, residual: Tensor | None = None, scale: float = 1.0
    ) -> Bound:
        bound: Bound = self.kernel.bind(x, self.weight, out, residual, scale)
        return bound


@dataclass(frozen=True)
class Projection(Part):
    """Matrices that take one input, and put their outputs side by side.

    Neighbours of one format run as one kernel, unless each has its own order of columns.
    """

    weights: Sequence[Param]
    #: One for each matrix, or none.
    biases: Sequence[Param] = ()

    def params(self) -> Sequence[Param]:
        return *self.weights, *self.biases

    def specs(self, formats: Formats, dtype: torch.dtype) -> list[Spec]:
        def kernel_of(weight: Param) -> tuple[WeightFormat | None, object]:
            format = formats[weight.key]
            return format, format and format.reordered and weight.key

        columns = self.weights[0].own_shape[1]
        return [
            LinearSpec(columns, sum(weight.own_shape[0] for weight in run), dtype, format)
            for (format, _), run in itertools.groupby(self.weights, kernel_of)
        ]

    def load(self, kernels: list[Any], read: Reader) -> "LoadedProjection":
        weights = iter(self.weights)
        for kernel in kernels:
            filled = 0
            while filled < kernel.spec.out_features:
                for first, rows in read.slabs(weight := next(weights)):
                    kernel.load(rows, filled + first)
                filled += weight.own_shape[0]
        if self.biases:
            bias = torch.cat([read.vector(one) for one in self.biases])
            for kernel, own in zip(kernels, bias.split(_widths(kernels)), strict=True):
                kernel.load_bias(own)
        return LoadedProjection(kernels)

    def work(self, formats: Formats, dtype: torch.dtype) -> Work:
        return Work(2 * sum(w.size for w in self.weights), bytes_of(self.weights, formats, dtype))


class Lookup(Projection):
    """One matrix whose rows are looked up, and which unlike a `Table` may stay quantized."""

    def work(self, formats: Formats, dtype: torch.dtype) -> Work:
        return Work()


class LoadedProjection(NamedTuple):
    kernels: list[Any]

    def bind(self, x: Tensor, out: Tensor, scale: float = 1.0) -> Iterator[Bound]:
        for kernel, own in zip(self.kernels, out.split(_widths(self.kernels), 1), strict=True):
            yield kernel.bind(x, own, scale)


def _widths(kernels: list[Any]) -> list[int]:
    return [kernel.spec.out_features for kernel in kernels]


@dataclass(frozen=True)
class HeadProjection(Part):
    """A matrix for each head, from equal runs of a weight's rows. Loads as their kernel."""

    weight: Param
    heads: int
    #: Whether each head's input is as wide as its run is long, and not as its rows are.
    transposed: bool = False

    def params(self) -> Sequence[Param]:
        return (self.weight,)

    def specs(self, formats: Formats, dtype: torch.dtype) -> list[Spec]:
        rows, columns = self.weight.own_shape
        sizes = (rows // self.heads, columns)[:: 1 if self.transposed else -1]
        return [HeadLinearSpec(self.heads, sizes[0], sizes[1], dtype, formats[self.weight.key])]

    def load(self, kernels: list[Any], read: Reader) -> Any:
        for head, run in enumerate(read.vector(self.weight).chunk(self.heads)):
            matrix = run.T.contiguous() if self.transposed else run
            kernels[0].load(head, read.converted(self.weight, matrix))
        return kernels[0]

    def work(self, formats: Formats, dtype: torch.dtype) -> Work:
        return Work(2 * self.weight.size, bytes_of([self.weight], formats, dtype))


@dataclass(frozen=True)
class Bank(Part):
    """MLPs, of which each token takes `top_k`. Loads as their kernel."""

    #: Each expert's matrices: one for each input of the activation, and the down.
    experts: Sequence[Sequence[Param]]
    #: The same for all experts at once, or none.
    biases: Sequence[Param]
    top_k: int
    activation: Activation

    def params(self) -> Sequence[Param]:
        return *self._weights, *self.biases

    def specs(self, formats: Formats, dtype: torch.dtype) -> list[Spec]:
        each = [_one_format(same, formats) for same in zip(*self.experts, strict=True)]
        width, hidden = self.experts[0][0].own_shape
        sizes = len(self.experts), hidden, width
        if isinstance(self.activation, ClampedSwiGLU):
            return [ExpertsSpec(*sizes, dtype, None, self.activation).in_formats(each)]
        return [UngatedExpertsSpec(*sizes, dtype).in_formats(each)]

    def load(self, kernels: list[Any], read: Reader) -> Any:
        (kernel,) = kernels
        for expert, weights in enumerate(self.experts):
            for part, weight in zip((*self.activation.inputs, "down"), weights, strict=True):
                kernel.load(expert, part, read.matrix(weight))
        if self.biases:
            *inputs, down = (read.vector(one).view(len(self.experts), -1) for one in self.biases)
            kernel.load_bias(torch.cat(inputs, dim=1), down)
        return kernel

    def work(self, formats: Formats, dtype: torch.dtype) -> Work:
        width, hidden = self.experts[0][0].own_shape
        return Work(
            flops_a_token=2 * len(self.experts[0]) * self.top_k * width * hidden,
            nbytes=bytes_of(self._weights, formats, dtype),
            passed_over=1 - self.top_k / len(self.experts),
            scratch_a_token=4 * self.top_k * (hidden + width),
        )

    @property
    def _weights(self) -> list[Param]:
        return list(itertools.chain.from_iterable(self.experts))


def _one_format(weights: Sequence[Param], formats: Formats) -> WeightFormat | None:
    examples = {formats[weight.key]: weight.key.name for weight in reversed(weights)}
    if len(examples) > 1:
        one, other, *_ = (f"{n} is {f.name if f else 'unquantized'}" for f, n in examples.items())
        raise UnsupportedError(
            f"{one}, but {other}; a layer's experts run as one kernel, and different formats for "
            "different experts are not implemented"
        )
    return next(iter(examples))
