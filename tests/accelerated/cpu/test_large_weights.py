"""Packed weights of over 4 GiB, which conformance cannot hold: only their last rows are loaded."""

import pytest
import torch

from verikern.conformance.harness.runner import why_not_here
from verikern.ops.catalog import CPU, KERNELS
from verikern.ops.random_weights import random_weight
from verikern.reference.ops.experts import ExpertsSpec
from verikern.reference.ops.linear import LinearSpec
from verikern.reference.ops.quantize import CONVERSIONS
from verikern.registry import accepts

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("quantization", [None, "int8"])]
BF16, DEPTH, ROWS = torch.bfloat16, 1024, 64


def tiers(spec):
    own = (k for k in KERNELS if k.op == spec.op and k.invariant and k.device_type == "cpu")
    return [kernel for kernel in own if accepts(kernel, spec) and not why_not_here(kernel)]


def rows_past_4_gib(format):
    return 2**32 // (DEPTH * (1 if format else 2)) + ROWS


def test_the_last_rows_of_a_matrix_give_the_bits_that_they_give_alone(quantization):
    rng, format = torch.Generator().manual_seed(0), CONVERSIONS.get(quantization)
    weight = random_weight(rng, format, BF16, (ROWS, DEPTH), 0.1)
    x = torch.randn(1, DEPTH, generator=rng).to(BF16)

    def last_rows(kernel, features):
        layer, out = (
            kernel.factory(LinearSpec(DEPTH, features, BF16, format), CPU),
            x.new_empty(1, features),
        )
        layer.load(weight, features - ROWS)
        layer.bind(x, out)()
        return torch.cat([out[0, -ROWS:], layer.rows(torch.tensor([features - 1]))[0]])

    for kernel in tiers(LinearSpec(DEPTH, ROWS, BF16, format)):
        assert torch.equal(last_rows(kernel, rows_past_4_gib(format)), last_rows(kernel, ROWS))


def test_the_last_expert_gives_the_bits_that_it_gives_alone(quantization):
    rng, format = torch.Generator().manual_seed(0), CONVERSIONS.get(quantization)
    shapes = {"gate": (ROWS, DEPTH), "up": (ROWS, DEPTH), "down": (DEPTH, ROWS)}
    weights = {part: random_weight(rng, format, BF16, shape, 0.1) for part, shape in shapes.items()}
    x = torch.randn(1, DEPTH, generator=rng).to(BF16)

    def last_expert(kernel, experts):
        layer, out = kernel.factory(ExpertsSpec(experts, DEPTH, ROWS, BF16, format), CPU), x.clone()
        for part, weight in weights.items():
            layer.load(experts - 1, part, weight)
        layer.bind(x, torch.tensor([[experts - 1]], dtype=torch.int32), torch.ones(1, 1), out)()
        return out

    many = rows_past_4_gib(format) // (2 * ROWS) + 1  # of gate and up
    for kernel in tiers(ExpertsSpec(1, DEPTH, ROWS, BF16, format)):
        assert torch.equal(last_expert(kernel, many), last_expert(kernel, 1))
