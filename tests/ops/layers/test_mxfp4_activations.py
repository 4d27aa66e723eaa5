"""MXFP4 leaves activations as they are, though the avx2 tier multiplies them as integers."""

import pytest
import torch

import verikern as vk
from verikern.conformance.harness.budget import same_bits

WIDTH, ROWS = 96, 60
ONE, MINUS_ONE = 0x2, 0xA

pytestmark = [
    pytest.mark.parametrize("backend", ["portable", "avx2"]),
    pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str),
]


def layer(codes, dtype, backend):
    packed = (codes[:, 0::2] | codes[:, 1::2] << 4).to(torch.uint8)
    scales = torch.full((len(codes), WIDTH // 32), 127, dtype=torch.uint8)
    weight = vk.quantized_weight("mxfp4", packed, scales)
    try:
        return vk.Linear(weight, dtype=dtype, backend=backend)
    except vk.UnsupportedError as reason:
        pytest.skip(str(reason))


def every_value(dtype):
    values = torch.arange(-(1 << 15), 1 << 15).to(torch.int16).view(dtype)
    values = values[values.isfinite()]
    return values[values.float().abs().argsort()]


def spread(dtype):
    """Row r has magnitudes over r / 1.5 powers of two."""
    rng = torch.Generator().manual_seed(0)
    powers = torch.rand(ROWS, WIDTH, generator=rng) * torch.arange(ROWS)[:, None] / 1.5
    return (torch.randn(ROWS, WIDTH, generator=rng) * 2 ** (12 - powers)).to(dtype)


def test_the_identity_returns_every_value_whatever_is_beside_it(dtype, backend):
    identity = layer(ONE * torch.eye(WIDTH, dtype=torch.int64), dtype, backend)
    values = every_value(dtype)
    values = torch.cat([values, values[: -len(values) % WIDTH]])
    shuffled = values[torch.randperm(len(values), generator=torch.Generator().manual_seed(0))]
    for x in (values.view(-1, WIDTH), shuffled.view(-1, WIDTH), spread(dtype)):
        assert torch.equal(identity(x), x)


def test_flushing_subnormals_leaves_normal_values_alone(dtype, backend):
    identity = layer(ONE * torch.eye(WIDTH, dtype=torch.int64), dtype, backend)
    x = torch.zeros(1, WIDTH, dtype=dtype)
    x[0, 1] = 1.5 * 2**8 * torch.finfo(dtype).tiny
    x[0, 0] = 2**22 * x[0, 1].float().clamp(max=2**-7)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # the mode is the calling thread's
    torch.set_flush_denormal(True)
    try:
        y = identity(x)
    finally:
        torch.set_flush_denormal(False)
        torch.set_num_threads(threads)
    assert torch.equal(y, x)


def test_a_row_has_the_same_bits_alone_and_among_others(dtype, backend):
    codes = torch.randint(16, (70, WIDTH), generator=torch.Generator().manual_seed(0))
    linear, x = layer(codes, dtype, backend), spread(dtype)
    together = linear(x)
    for rows in (1, 2, 3, 7):
        assert same_bits(torch.cat([linear(part) for part in x.split(rows)]), together).all(), rows


def test_infinities_add_as_they_do_in_floating_point(dtype, backend):
    codes = torch.full((4, WIDTH), ONE)
    codes[1], codes[2, 40], codes[3, 41] = MINUS_ONE, MINUS_ONE, 0
    x = torch.ones(2, WIDTH, dtype=dtype)
    x[0, 36:44] = torch.inf
    expected = [[torch.inf, -torch.inf, torch.nan, torch.nan], [96, -96, 94, 95]]
    actual = layer(codes, dtype, backend)(x)
    torch.testing.assert_close(actual, x.new_tensor(expected), rtol=0, atol=0, equal_nan=True)
