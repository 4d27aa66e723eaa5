"""Moves a checkpoint's tensors into the decoder's kernels, one at a time."""

import math

import torch
from tqdm import tqdm

from ..ops.checks import converted
from ..ops.interfaces import ExpertsKernel, LinearKernel
from ..ops.weights import Converter
from .checkpoint import Checkpoint
from .decoder import Decoder, Layer
from .manifest import Weight, manifest
from .specs import Kernels, conversion_specs


def load_weights(decoder: Decoder, checkpoint: Checkpoint, kernels: Kernels) -> None:
    quantizers = kernels.build(conversion_specs(decoder.config))

    def converter(kernel: LinearKernel | ExpertsKernel) -> Converter:
        return Converter(decoder.dtype, quantizers.get(kernel.spec.quantization or ""))

    weights = list(manifest(decoder.config, checkpoint.entries))
    total = sum(math.prod(weight.shape) for weight in weights)
    # Shown only when it takes a while.
    with tqdm(desc="Loading", total=total, unit=" weights", unit_scale=True, delay=0.5) as progress:
        for weight in weights:
            owner = decoder if weight.layer is None else decoder.layers[weight.layer]
            if len(weight.shape) == 1:
                vector = owner.vectors[weight.role][weight.first :]
                vector[: weight.shape[0]] = checkpoint.read(weight.name)
            elif weight.role in owner.linears:
                linear = owner.linears[weight.role]
                for first, slab in checkpoint.slabs(weight.name):
                    linear.load(
                        converter(linear)(f"tensor {weight.name}", slab), weight.first + first
                    )
            elif isinstance(owner, Layer):
                _load_experts(owner, weight, checkpoint, converter(owner.experts))
            else:
                for first, slab in checkpoint.slabs(weight.name):
                    rows = converted(f"tensor {weight.name}", slab, decoder.dtype)
                    decoder.embedding[first : first + len(rows)] = rows
            progress.update(math.prod(weight.shape))
    for layer in decoder.layers:
        _load_biases(layer)


def _load_experts(layer: Layer, weight: Weight, checkpoint: Checkpoint, convert: Converter) -> None:
    label = f"tensor {weight.name}"
    if len(weight.shape) == 2:
        matrix = convert(label, checkpoint.read(weight.name))
        layer.experts.load(weight.first, weight.role, matrix)
        return
    parts = ("gate", "up") if weight.role == "stacked_gate_up" else ("down",)
    for first, slab in checkpoint.slabs(weight.name):
        for expert, stacked in enumerate(slab, first):
            for part, matrix in zip(parts, stacked.chunk(len(parts)), strict=True):
                layer.experts.load(expert, part, convert(label, matrix))


def _load_biases(layer: Layer) -> None:
    vectors = layer.vectors
    for role, linear in layer.linears.items():
        if (bias := vectors.pop(f"{role}_bias", None)) is not None:
            linear.load_bias(bias)
    if "down_bias" in vectors:
        gate_up = torch.cat([vectors.pop("gate_bias"), vectors.pop("up_bias")])
        layer.experts.load_bias(gate_up[None], vectors.pop("down_bias")[None])
