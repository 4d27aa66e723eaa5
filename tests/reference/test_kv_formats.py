"""The KV formats as users meet them, through `PagedKVCache` and `paged_attention`."""

import logging
import math
from itertools import pairwise

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import verikern as vk
from verikern.reference.formats.kv_formats import KV_FORMATS
from verikern.reference.formats.turboquant import centroids, rotation

BLOCK_SIZE = 16
QUANTIZED = [name for name in KV_FORMATS if name != "auto"]
#: Bits of a key's and of a value's element.
TURBOQUANT = {
    "turboquant_k8v4": (8, 4),
    "turboquant_4bit_nc": (4, 4),
    "turboquant_k3v4_nc": (3, 4),
    "turboquant_3bit_nc": (3, 3),
}
#: The least mean squared error of a scalar quantizer on N(0, 1), by bits.
LLOYD_MAX = {1: 0.3634, 2: 0.1175, 3: 0.0345, 4: 0.0095}

every_backend = pytest.mark.parametrize("backend", ["auto", "reference"])


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def filled(name, key, value, backend="auto"):
    blocks = -(-len(key) // BLOCK_SIZE)
    cache = vk.PagedKVCache(blocks, BLOCK_SIZE, *key.shape[1:], name, key.dtype, backend=backend)
    cache.write(key, value, range(len(key)))
    return cache


def round_trip(name, x, backend="auto"):
    return filled(name, x, x, backend).read(range(len(x)))


def prefill(query, cache):
    table = list(range(-(-len(query) // BLOCK_SIZE)))
    return vk.paged_attention(query, cache, [table], [len(query)], [len(query)])


def exact_prefill(query, key, value):
    heads_first = (tensor.double().transpose(0, 1) for tensor in (query, key, value))
    return scaled_dot_product_attention(*heads_first, is_causal=True).transpose(0, 1)


def relative_error(actual, exact):
    return float((actual.double() - exact.double()).norm() / exact.double().norm())


def vllm_slot_bytes(name, dim):
    if name == "int8":
        return 2 * (dim + 4)  # its int8_per_token_head has an fp32 scale for each
    if name not in TURBOQUANT:
        return (4 if name == "auto" else 2) * dim
    key_bits, value_bits = TURBOQUANT[name]
    key = dim if key_bits == 8 else math.ceil(dim * key_bits / 8) + 2
    slot = key + math.ceil(dim * value_bits / 8) + 4
    return slot + slot % 2


@pytest.mark.parametrize("dim", [7, 64, 80, 96, 128, 256])
@pytest.mark.parametrize("name", KV_FORMATS)
def test_nbytes_is_what_was_allocated_and_no_more_than_vllms(name, dim):
    cache = vk.PagedKVCache(5, BLOCK_SIZE, 3, dim, name)
    assert cache.nbytes == cache._pages.untyped_storage().nbytes()
    assert cache.nbytes <= 5 * BLOCK_SIZE * 3 * vllm_slot_bytes(name, dim)


def test_the_bytes_of_a_token_at_head_size_128():
    sizes = [vk.PagedKVCache(1, 1, 1, 128, name).nbytes for name in KV_FORMATS]
    assert sizes == [512, 264, 256, 256, 196, 134, 118, 102]


@pytest.mark.parametrize("name", ["fp4", "FP8", "", None, torch.float8_e4m3fn, ["fp8"]])
def test_an_unknown_format_is_refused_with_the_choices(name):
    with pytest.raises(ValueError, match=f"choose from {', '.join(KV_FORMATS)}"):
        vk.PagedKVCache(1, BLOCK_SIZE, 1, 8, name)


def test_a_cache_that_the_named_backend_cannot_read_is_refused():
    with pytest.raises(vk.UnsupportedError, match="dtype is float32"):
        vk.PagedKVCache(1, BLOCK_SIZE, 1, 8, "fp8", torch.float32, backend="portable")


@every_backend
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("fp8", [16, 288, 448, 448, -448]),
        ("fp8_e4m3", [16, 288, 448, 448, -448]),
        ("fp8_e5m2", [16, 320, 1024, 57344, -57344]),
    ],
)
def test_fp8_rounds_to_nearest_and_saturates(name, expected, backend):
    x = torch.tensor([[[17, 300, 1000, 3e38, -math.inf]]]).bfloat16()
    for read in round_trip(name, x, backend):
        assert read.flatten().tolist() == expected


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["fp8", "fp8_e5m2"])
def test_every_16_bit_value_gets_the_references_fp8_code(name, dtype):
    x = torch.arange(-(2**15), 2**15).short().view(dtype).view(-1, 1, 64)
    actual, expected = (round_trip(name, x, backend) for backend in ("auto", "reference"))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("bits", LLOYD_MAX)
def test_the_codebooks_reach_lloyd_maxs_distortion(bits):
    x = torch.linspace(-9, 9, 100_001, dtype=torch.float64)
    error = (x[:, None] - centroids(bits)).square().amin(1)
    density = (-x.square() / 2).exp() / math.sqrt(2 * math.pi)
    assert float(torch.trapezoid(error * density, x)) == pytest.approx(LLOYD_MAX[bits], abs=5e-5)
    assert all(a < b for a, b in pairwise(centroids(bits)))


@pytest.mark.parametrize("dim", [1, 2, 7, 64, 80, 96])
def test_the_rotation_is_orthogonal_and_spreads_every_channel(dim):
    matrix = rotation(dim)
    torch.testing.assert_close(matrix @ matrix.T, torch.eye(dim, dtype=torch.float64))
    assert matrix.square().max() <= 2 / dim + 1e-12


@pytest.mark.parametrize("dim", [64, 80, 96, 128])
@pytest.mark.parametrize("name", ["turboquant_4bit_nc", "turboquant_3bit_nc"])
def test_key_distortion_is_no_worse_than_lloyd_maxs_and_norms_are_kept(name, dim):
    """A short unit vector's coordinates have lighter tails than a Gaussian, so it does better."""
    key = torch.nn.functional.normalize(normal(4096, 1, dim), dim=-1).bfloat16()
    read = round_trip(name, key)[0].double()
    distortion = float((read - key).square().sum(-1).mean())
    bits = TURBOQUANT[name][0]
    assert 4**-bits < distortion <= LLOYD_MAX[bits]  # no code at all beats the first
    torch.testing.assert_close(read.norm(dim=-1), key.double().norm(dim=-1), rtol=2**-7, atol=0)


@every_backend
def test_an_int8_element_is_within_a_step(backend):
    """Half of one for its code, and the rest for the roundings to bf16."""
    x = normal(64, 2, 80).half()
    step = (x.amax(-1) - x.amin(-1)).double() / 255
    for read in round_trip("int8", x, backend):
        assert ((read.double() - x).abs().amax(-1) <= step).all()


@pytest.mark.parametrize("name", TURBOQUANT)
def test_a_value_is_within_half_a_step(name):
    value = normal(64, 2, 80).bfloat16()
    read, value = round_trip(name, value)[1].double(), value.double()
    step = (value.amax(-1) - value.amin(-1)) / (2 ** TURBOQUANT[name][1] - 1)
    roundings = 2**-7 * value.abs().amax(-1)
    assert ((read - value).abs().amax(-1) <= step / 2 + roundings).all()


@every_backend
@pytest.mark.parametrize("size", [1e-30, 1e5, 1e30, torch.finfo(torch.bfloat16).max])
@pytest.mark.parametrize("name", ["int8", "turboquant_4bit_nc", "turboquant_3bit_nc"])
def test_no_scale_or_norm_overflows_or_vanishes(name, size, backend):
    x = (normal(16, 1, 64).mul(3).tanh() * size).bfloat16()
    for read in round_trip(name, x, backend):
        assert relative_error(read, x) < 0.25


@pytest.mark.parametrize("size", [1e-30, 3e36])
@pytest.mark.parametrize("name", ["int8", "turboquant_k8v4", "turboquant_3bit_nc"])
def test_evenly_weighted_values_neither_overflow_nor_vanish(name, size):
    value = (normal(256, 1, 64) * size).bfloat16()
    zeros = torch.zeros_like(value)
    cache = filled(name, zeros, value)
    assert (
        relative_error(prefill(zeros, cache), exact_prefill(zeros, *cache.read(range(256)))) < 2**-6
    )


@every_backend
@pytest.mark.parametrize("name", KV_FORMATS)
def test_zeros_and_unwritten_slots_read_as_zeros(name, backend):
    zeros = torch.zeros(3, 2, 80, dtype=torch.bfloat16)
    cache = filled(name, zeros, zeros, backend)
    assert not any(part.any() for part in cache.read(range(BLOCK_SIZE)))


@pytest.mark.parametrize("dim", [7, 80, 96])
@pytest.mark.parametrize("name", QUANTIZED)
def test_attention_is_over_what_the_cache_reads_back(name, dim):
    query, key, value = normal(3, 40, 2, dim).half()
    cache = filled(name, key, value)
    out = prefill(query, cache)
    assert relative_error(out, exact_prefill(query, *cache.read(range(40)))) < 2**-9
    assert 2**-9 < relative_error(out, exact_prefill(query, key, value)) < 0.3


@every_backend
@pytest.mark.parametrize("name", KV_FORMATS)
def test_a_pool_of_nan_gives_what_a_zeroed_pool_gives(name, backend):
    query, key, value = normal(3, 1, 2, 64).bfloat16()
    nan = torch.full((BLOCK_SIZE, 2, 64), math.nan, dtype=torch.bfloat16)
    poisoned = filled(name, nan, nan, backend)
    assert all(part.isnan().all() for part in poisoned.read([1]))
    poisoned.write(key, value, [0])
    assert torch.equal(prefill(query, poisoned), prefill(query, filled(name, key, value, backend)))


@pytest.mark.parametrize("offset", [0, 1, 2.5, 5, 50])
@pytest.mark.parametrize("name", KV_FORMATS)
def test_keys_with_a_shared_offset_stay_accurate_or_the_user_is_told(name, offset, caplog):
    query, key, value = normal(3, 64, 2, 64).bfloat16()
    shifted = (key + offset * normal(2, 64, seed=1)).bfloat16()
    with caplog.at_level(logging.WARNING, "verikern"):
        errors = [
            relative_error(prefill(query, filled(name, k, value)), exact_prefill(query, k, value))
            for k in (key, shifted)
        ]
    told = "skip this layer" in caplog.text
    assert told == (offset >= 5 and name != "auto")
    assert told or errors[1] < 3 * errors[0]
