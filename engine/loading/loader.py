"""Moves a checkpoint's tensors into the decoder's kernels, one at a time."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ...ops.catalog import CPU
from ...ops.checks import converted
from ...ops.weights import Converter
from ...reference.formats.weight_formats import QuantizedWeight, values_of
from ..checkpoint.files import Checkpoint
from ..checkpoint.stored_formats import format_of
from ..metrics.progress import Progress
from ..models.common.weight_names import Weight, unquantized_names, weights_of
from ..parallel import cuts
from ..planning.kernels import Kernels, conversion_specs
from ..runtime.decoder import Decoder, Layer

Matrix = Tensor | QuantizedWeight


def load_weights(decoder: Decoder, checkpoint: Checkpoint, kernels: Kernels) -> None:
    loader = _Loader(decoder, checkpoint, kernels)
    config, present = decoder.config, unquantized_names(checkpoint.entries)
    # A share's weights have the whole's names and shapes, and their own places in the kernels.
    pairs = zip(weights_of(config.whole, present), weights_of(config, present), strict=True)
    weights = {whole: own.first for whole, own in pairs}
    total = sum(math.prod(weight.shape) for weight in weights)
    shown = False if config.share and config.share.rank else None
    with Progress("Loading", total, "weights", shown=shown, delay=0.5, unit_scale=True) as progress:
        for weight, first in weights.items():
            loader.load(weight, first)
            progress.update(math.prod(weight.shape))
    for layer in decoder.layers:
        _load_biases(layer)


class _Loader:
    def __init__(self, decoder: Decoder, checkpoint: Checkpoint, kernels: Kernels) -> None:
        self._decoder, self._checkpoint = decoder, checkpoint
        self._share = decoder.config.share
        self._packings = decoder.config.packings or {}
        self._quantizers = kernels.build(conversion_specs(decoder.config))

    def load(self, weight: Weight, start: int) -> None:
        decoder, share = self._decoder, self._share
        owner = decoder if weight.layer is None else decoder.layers[weight.layer]
        if weight.role in owner.vectors:
            values = self._checkpoint.read(weight.name)
            if weight.interleaved:
                values = torch.cat([values[:, 0::2], values[:, 1::2]], dim=1)
            values = cuts.vector(share, weight, values) if share else values
            owner.vectors[weight.role][start:][: values.numel()] = values.flatten()
        elif weight.role in owner.linears:
            for first, slab in self._slabs(weight):
                owner.linears[weight.role].load(self._kept(weight, slab), start + first)
        elif isinstance(owner, Layer):
            for expert, part, matrix in self._experts(weight):
                if share and weight.layer is not None:
                    matrix = cuts.expert(share, weight.layer, part, matrix)
                owner.experts.load(expert, part, self._kept(weight, matrix))
        else:
            for first, slab in self._slabs(weight):
                rows = converted(f"tensor {weight.name}", values_of(slab), decoder.dtype)
                decoder.embedding[first : first + len(rows)] = rows

    def _slabs(self, weight: Weight) -> Iterator[tuple[int, Matrix]]:
        slabs: Iterator[tuple[int, Matrix]]
        if packing := self._packings.get(weight.name):
            slabs = packing.slabs(self._checkpoint, weight.name, weight.shape)
        else:
            slabs = self._checkpoint.slabs(weight.name)
        return cuts.slabs(self._share, weight, slabs) if self._share else slabs

    def _matrix(self, weight: Weight, *expert: int) -> Matrix:
        if packing := self._packings.get(weight.name):
            slabs = packing.slabs(self._checkpoint, weight.name, weight.shape, *expert)
            whole = QuantizedWeight.empty(packing.format(weight.shape[-1]), weight.shape[-2:], CPU)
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
