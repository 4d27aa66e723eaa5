"""Seeded properties of the weight packers, in every format and at random shapes."""

import itertools
import random

import pytest
import torch

from verikern.accelerated.cpu.panels import WIDTH, Panels
from verikern.conformance.records.shared.values import EVERY_FORMAT
from verikern.ops.random_weights import random_weight
from verikern.reference.formats.weight_formats import values_of

KINDS = [
    (None, torch.bfloat16),
    (None, torch.float16),
    *((f, torch.bfloat16) for f in EVERY_FORMAT),
]


@pytest.mark.parametrize(("format", "dtype"), KINDS, ids=str)
def test_pieces_in_any_order_pack_as_the_whole_does_and_read_back(format, dtype):
    for seed in range(12):
        rng = random.Random(seed)
        shape = rng.randint(1, 3 * WIDTH + 1), rng.choice([rng.randint(1, 40), rng.randint(1, 600)])
        weight = random_weight(torch.Generator().manual_seed(seed), format, dtype, shape, 1.0)
        whole, pieces = (Panels(3, *shape, dtype, format) for _ in range(2))
        whole.write(1, weight, 0)
        cuts = sorted({0, len(weight), *(rng.randrange(len(weight)) for _ in range(3))})
        spans = list(itertools.pairwise(cuts))
        for first, end in rng.sample(spans, len(spans)):
            pieces.write(1, weight[first:end], first)
        assert torch.equal(pieces.data, whole.data), seed
        assert not whole.data[0].any() and not whole.data[2].any(), seed
        assert torch.equal(whole.read(1, torch.arange(len(weight))), values_of(weight)), seed


@pytest.mark.parametrize(
    ("format", "dtype"), [k for k in KINDS if not (k[0] and k[0].reordered)], ids=str
)
def test_interleaved_matrices_leave_each_other_alone(format, dtype):
    run = WIDTH // 2
    for seed in range(6):
        rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
        rows, width = rng.randint(1, 70), rng.randint(1, 300)
        panels = Panels(1, 2 * -(-rows // run) * run, width, dtype, format)
        pair = [random_weight(generator, format, dtype, (rows, width), 1.0) for _ in range(2)]
        for half in rng.sample(range(2), 2):
            panels.write(0, pair[half], half * run, run)
        features = torch.arange(rows) // run * WIDTH + torch.arange(rows) % run
        for half, weight in enumerate(pair):
            assert torch.equal(panels.read(0, features + half * run), values_of(weight)), seed
