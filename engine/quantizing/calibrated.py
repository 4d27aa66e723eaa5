"""Runs each block on the samples, and rounds its matrices to suit the inputs that they got.

Every block's inputs are the unquantized model's, so one pass is enough.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...ops.op import Bound
from ...reference.formats.weight_formats import QuantizedWeight, WeightFormat, values_of
from ...reference.ops.activation import ClampedSwiGLU
from ..blocks.param import Param
from ..blocks.parts import Bank, Part
from ..loading.blockwise import Blockwise
from ..loading.loader import Loader
from ..loading.model import Model
from ..runtime.decoder import Loaded
from .moments import moments_of
from .rounding import to_nearest, with_feedback
from .targets import Target, Targets

#: Experts are rounded together, up to this many weights in one of their matrices.
_AT_ONCE = 1 << 22
#: A feature's share of the codes' range grows by this power of its importance.
_BALANCE = 0.15

#: A tensor may come as several matrices, which go above each other.
Rounded = dict[Target, list[QuantizedWeight]]


class _Tap:
    """Stands in for a loaded part, and keeps a copy of its inputs."""

    def __init__(self, part: Part, loaded: Any) -> None:
        self._loaded, self._is_bank = loaded, isinstance(part, Bank)
        self._seen: list[list[Tensor]] = []

    def bind(self, *arguments: Any) -> Any:
        inputs, bound = arguments[: 3 if self._is_bank else 1], self._loaded.bind(*arguments)
        calls: list[Bound] = [bound] if self._is_bank else list(bound)

        def run() -> None:
            self._seen.append([one.clone() for one in inputs])
            for call in calls:
                call()

        return run if self._is_bank else [run]

    def inputs(self) -> list[Tensor]:
        return [torch.cat(windows) for windows in zip(*self._seen, strict=True)]


def rounded_blocks(
    model: Model, windows: Sequence[list[int]], targets: Targets
) -> Iterator[tuple[int, Rounded]]:
    """For each block, how many weights it has, and its matrices."""
    stream = Blockwise(model, windows)
    rounder = _Rounder(model, targets)
    for one in model.plan.blocks:
        block, parts = stream.load(one)
        taps = {
            name: _Tap(part, parts[name])
            for name, part in one.parts.items()
            if any(targets[p.key].format.code.bits < 8 for p in part.params() if p.key in targets)
        }
        stream.run(Loaded(block, {**parts, **taps}))
        inputs = {name: tap.inputs() for name, tap in taps.items()}
        del parts, taps
        if not all(tensor.isfinite().all() for own in inputs.values() for tensor in own):
            raise ValueError(f"{model.plan.model} computes NaN or infinity in layer {block.layer}")
        rounded: Rounded = {}
        for name, part in one.parts.items():
            if isinstance(part, Bank) and name in inputs:
                rounded |= rounder.bank(part, *inputs[name])
            else:
                rounded |= rounder.matrices(part, *inputs.get(name, ()))
        yield one.size, rounded


class _Rounder:
    def __init__(self, model: Model, targets: Targets) -> None:
        self._checkpoint, self._found = model.fetch(), model.plan.weights.found
        self._read, self._targets = Loader(model.plan, self._checkpoint, model.kernels), targets

    def matrices(self, part: Part, x: Tensor | None = None) -> Rounded:
        """Rows are rounded apart from each other, so they stay in the order that the files have."""
        moments = None if x is None else moments_of(x).damped()[None]
        rounded: Rounded = {}
        for param in part.params():
            if not (target := self._targets.get(param.key)) or target in rounded:
                continue
            slabs = self._stored(param)
            if moments is None or target.format.code.bits == 8:
                rounded[target] = [to_nearest(slab, target.format) for slab in slabs]
            else:
                whole = torch.cat(list(slabs)).float()[None]
                rounded[target] = [with_feedback(whole, moments, target.format)[0]]
        return rounded

    def bank(self, bank: Bank, x: Tensor, ids: Tensor, weights: Tensor) -> Rounded:
        overall, rounded = moments_of(x), Rounded()
        biases = [self._read.vector(one).view(len(bank.experts), -1) for one in bank.biases[:-1]]

        def problems(expert: int) -> list[tuple[Tensor, Tensor]]:
            """The matrices that take the expert's input, and then the down, with their moments."""
            *inputs, down = map(self._values, bank.experts[expert])
            tokens, ranks = torch.where(ids == expert)
            own, shares, stacked = x[tokens], weights[tokens, ranks], torch.cat(inputs)
            bias = torch.cat([one[expert] for one in biases]) if biases else None
            outer = overall
            if len(bank.experts) > 1:
                outer = moments_of(own, shares).backed_by(overall)
            inner = moments_of(own, shares, partial(_activated, bank, stacked, bias)).damped()
            if _is_linear_in_up(bank):
                _balance(stacked[-down.shape[1] :], down, inner)
            return [(stacked, outer.damped()), (down, inner)]

        step = max(1, _AT_ONCE // (2 * bank.experts[0][0].size))
        for first in range(0, len(bank.experts), step):
            experts = bank.experts[first : first + step]
            format = self._targets[experts[0][0].key].format
            inputs, downs = (
                _together(same, format)
                for same in zip(*map(problems, range(first, first + len(experts))), strict=True)
            )
            for index, params in enumerate(experts):
                width = params[0].shape[0]
                own = [inputs[index, at : at + width] for at in range(0, inputs.shape[1], width)]
                for param, matrix in zip(params, [*own, downs[index]], strict=True):
                    rounded.setdefault(self._targets[param.key], []).append(matrix)
        return rounded

    def _stored(self, param: Param) -> Iterator[Tensor]:
        """The rows of the tensor that it becomes."""
        origin, tensor = self._found[param.key]
        rows = [(0, self._read.vector(param))] if origin.expert is not None else None
        for _, slab in rows or self._checkpoint.slabs(tensor):
            yield _finite(origin.name, values_of(slab))

    def _values(self, param: Param) -> Tensor:
        return _finite(self._found[param.key].origin.name, self._read.vector(param))


def _finite(name: str, weight: Tensor) -> Tensor:
    if not all(extreme.isfinite() for extreme in weight.aminmax()):
        raise ValueError(f"tensor {name} has NaN or infinity, which cannot be quantized")
    return weight


def _activated(bank: Bank, stacked: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    projected = torch.nn.functional.linear(x, stacked, bias)
    return bank.activation(*projected.chunk(len(bank.activation.inputs), dim=1))


def _is_linear_in_up(bank: Bank) -> bool:
    gated = bank.activation
    plain = isinstance(gated, ClampedSwiGLU) and (gated.limit, gated.beta) == (math.inf, 0)
    return plain and not bank.biases


def _balance(up: Tensor, down: Tensor, moments: Tensor) -> None:
    """Enlarges the down's columns that matter most, and shrinks the rows of the up that feed them.

    The MLP stays the same, and those columns get finer steps. All three change in place.
    """
    size = down.square().mean(0).clamp(min=1e-30)
    factors = (moments.diagonal() / size) ** _BALANCE
    factors = (factors / factors.median()).clamp_(1 / 4, 4)
    up /= factors[:, None]
    down *= factors
    moments /= factors * factors[:, None]


def _together(problems: Sequence[tuple[Tensor, Tensor]], format: WeightFormat) -> QuantizedWeight:
    weights, moments = map(torch.stack, zip(*problems, strict=True))
    return with_feedback(weights, moments, format)
