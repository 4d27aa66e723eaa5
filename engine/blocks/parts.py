"""What blocks are built from. A part is some parameters, the kernels that take them, and a cost."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ...ops.op import Bound
from ...reference.formats.weight_formats import Weight, row_bytes
from ...reference.ops.activation import ClampedSwiGLU
from ...reference.ops.experts import ExpertsSpec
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

    Neighbours of one format run as one kernel.
    """

    weights: Sequence[Param]
    #: One for each matrix, or none.
    biases: Sequence[Param] = ()

    def params(self) -> Sequence[Param]:
        return *self.weights, *self.biases

    def specs(self, formats: Formats, dtype: torch.dtype) -> list[Spec]:
        columns = self.weights[0].own_shape[1]
        return [
            LinearSpec(columns, sum(weight.own_shape[0] for weight in run), dtype, format)
            for format, run in itertools.groupby(self.weights, lambda w: formats[w.key])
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


class LoadedProjection(NamedTuple):
    kernels: list[Any]

    def bind(self, x: Tensor, out: Tensor, scale: float = 1.0) -> Iterator[Bound]:
        for kernel, own in zip(self.kernels, out.split(_widths(self.kernels), 1), strict=True):
            yield kernel.bind(x, own, scale)


def _widths(kernels: list[Any]) -> list[int]:
    return [kernel.spec.out_features for kernel in kernels]


@dataclass(frozen=True)
class Bank(Part):
    """Gated MLPs, of which each token takes `top_k`. Loads as their kernel."""

    #: Each expert's gate, up and down.
    experts: Sequence[Sequence[Param]]
    #: The same three for all experts at once, or none.
    biases: Sequence[Param]
    top_k: int
    activation: ClampedSwiGLU

    def params(self) -> Sequence[Param]:
        return *self._weights, *self.biases

    def specs(self, formats: Formats, dtype: torch.dtype) -> list[Spec]:
        examples = {formats[weight.key]: weight.key.name for weight in reversed(self._weights)}
        if len(examples) > 1:
            one, other, *_ = (
                f"{n} is {f.name if f else 'unquantized'}" for f, n in examples.items()
            )
            raise UnsupportedError(
                f"{one}, but {other}; a layer's MLP or experts run as one kernel, and different "
                "formats within one are not implemented"
            )
        width, hidden = self.experts[0][0].own_shape
        (format,) = examples
        return [ExpertsSpec(len(self.experts), hidden, width, dtype, format, self.activation)]

    def load(self, kernels: list[Any], read: Reader) -> Any:
        (kernel,) = kernels
        for expert, weights in enumerate(self.experts):
            for part, weight in zip(("gate", "up", "down"), weights, strict=True):
                kernel.load(expert, part, read.matrix(weight))
        if self.biases:
            gate, up, down = (read.vector(one).view(len(self.experts), -1) for one in self.biases)
            kernel.load_bias(torch.cat([gate, up], dim=1), down)
        return kernel

    def work(self, formats: Formats, dtype: torch.dtype) -> Work:
        width, hidden = self.experts[0][0].own_shape
        return Work(
            flops_a_token=6 * self.top_k * width * hidden,
            nbytes=bytes_of(self._weights, formats, dtype),
            passed_over=1 - self.top_k / len(self.experts),
            scratch_a_token=4 * self.top_k * (hidden + width),
        )

    @property
    def _weights(self) -> list[Param]:
        return list(itertools.chain.from_iterable(self.experts))
