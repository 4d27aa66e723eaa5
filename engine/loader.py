"""Moves a checkpoint's tensors into the decoder's kernels, one at a time."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from tqdm import tqdm

from ..ops.checks import converted
from ..ops.weights import Converter
from ..reference.weight_formats import QuantizedWeight, values_of
from .checkpoint import Checkpoint
from .decoder import Decoder, Layer
from .specs import Kernels, conversion_specs
from .stored_formats import format_of
from .weight_names import Weight, unquantized_names, weights_of

Matrix = Tensor | QuantizedWeight


def load_weights(decoder: Decoder, checkpoint: Checkpoint, kernels: Kernels) -> None:
    loader = _Loader(decoder, checkpoint, kernels)
    weights = list(weights_of(decoder.config, unquantized_names(checkpoint.entries)))
    total = sum(math.prod(weight.shape) for weight in weights)
    # Shown only when it takes a while.
    with tqdm(desc="Loading", total=total, unit=" weights", unit_scale=True, delay=0.5) as progress:
        for weight in weights:
            loader.load(weight)
            progress.update(math.prod(weight.shape))
    for layer in decoder.layers:
        _load_biases(layer)


class _Loader:
    def __init__(self, decoder: Decoder, checkpoint: Checkpoint, kernels: Kernels) -> None:
        self._decoder, self._checkpoint = decoder, checkpoint
        self._packings = decoder.config.packings or {}
        self._quantizers = kernels.build(conversion_specs(decoder.config))

    def load(self, weight: Weight) -> None:
        decoder = self._decoder
        owner = decoder if weight.layer is None else decoder.layers[weight.layer]
        if weight.role in owner.vectors:
            values = self._checkpoint.read(weight.name)
            if weight.interleaved:
                values = torch.cat([values[:, 0::2], values[:, 1::2]], dim=1)
            owner.vectors[weight.role][weight.first :][: values.numel()] = values.flatten()
        elif weight.role in owner.linears:
            for first, slab in self._slabs(weight):
                owner.linears[weight.role].load(self._kept(weight, slab), weight.first + first)
        elif isinstance(owner, Layer):
            for expert, part, matrix in self._experts(weight):
                owner.experts.load(expert, part, self._kept(weight, matrix))
        else:
            for first, slab in self._slabs(weight):
                rows = converted(f"tensor {weight.name}", values_of(slab), decoder.dtype)
                decoder.embedding[first : first + len(rows)] = rows

    def _slabs(self, weight: Weight) -> Iterator[tuple[int, Matrix]]:
        if packing := self._packings.get(weight.name):
            return packing.slabs(self._checkpoint, weight.name, weight.shape)
        return self._checkpoint.slabs(weight.name)

    def _matrix(self, weight: Weight, *expert: int) -> Matrix:
        if packing := self._packings.get(weight.name):
            slabs = packing.slabs(self._checkpoint, weight.name, weight.shape, *expert)
            device = self._decoder.embedding.device
            whole = QuantizedWeight.empty(
                packing.format(weight.shape[-1]), weight.shape[-2:], device
            )
            for first, slab in slabs:
                whole[first : first + len(slab)] = slab
            return whole
        matrix = self._checkpoint.read(weight.name, *expert)
        return matrix.T if weight.transposed else matrix

    def _experts(self, weight: Weight) -> Iterator[tuple[int, str, Matrix]]:
        if len(weight.shape) == 2:
            yield weight.first, weight.role, self._matrix(weight)
            return
        for expert in range(weight.shape[0]):
            matrix, half = self._matrix(weight, expert), weight.shape[1] // 2
            if weight.role == "stacked_down":
                yield expert, "down", matrix
            else:
                yield expert, "gate", matrix[0::2] if weight.interleaved else matrix[:half]
                yield expert, "up", matrix[1::2] if weight.interleaved else matrix[half:]

    def _kept(self, weight: Weight, matrix: Matrix) -> Matrix:
        """In the format that its kernel keeps it in."""
        format = format_of(self._decoder.config, weight)
        quantizer = self._quantizers.get(format.code.name) if format else None
        convert = Converter(self._decoder.dtype, quantizer)
        return convert(f"tensor {weight.name}", matrix if format else values_of(matrix))


def _load_biases(layer: Layer) -> None:
    vectors = layer.vectors
    for role, linear in layer.linears.items():
        if (bias := vectors.pop(f"{role}_bias", None)) is not None:
            linear.load_bias(bias)
    if "down_bias" in vectors:
        gate_up, down = vectors.pop("gate_up_bias"), vectors.pop("down_bias")
        layer.experts.load_bias(*(bias.view(layer.own.experts, -1) for bias in (gate_up, down)))
