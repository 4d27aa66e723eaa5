"""The weight formats against their definitions, and quantized layers as users build them."""

import pytest
import torch

import verikern as vk
from verikern.reference.formats.weight_codes import FP8, MXFP4
from verikern.reference.ops.quantize import CONVERSIONS, quantize

BF16, FP16, E4M3 = torch.bfloat16, torch.float16, torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0, -0.5, -1, -1.5, -2, -3, -4, -6])

in_each_format = pytest.mark.parametrize("quantization", CONVERSIONS)
on_each_backend = pytest.mark.parametrize("backend", ["auto", "portable", "reference"])


def random(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def octets(*shape, below=256):
    rng = torch.Generator().manual_seed(sum(shape))
    return torch.randint(below, shape, generator=rng, dtype=torch.uint8)


def nibbles(packed):
    return torch.stack([packed & 15, packed >> 4], -1).flatten(-2).long()


def distance(a, b):
    return float((a.double() - b.double()).norm() / b.double().norm())


def test_fp8_is_torchs_e4m3():
    codes = torch.arange(256, dtype=torch.uint8)
    torch.testing.assert_close(
        FP8.decode(codes), codes.view(E4M3).float(), rtol=0, atol=0, equal_nan=True
    )
    every_bf16 = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(BF16).float()
    y = every_bf16[~every_bf16.isnan()]
    assert torch.equal(FP8.decode(FP8.encode(y)), y.clamp(-448, 448).to(E4M3).float())


def test_mxfp4_rounds_to_the_even_code_and_saturates():
    y = torch.tensor([0.25, 0.26, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 5.1, 9, -0.1, -0.75, -7])
    assert E2M1[MXFP4.encode(y).long()].tolist() == [0, 0.5, 1, 1, 2, 2, 4, 4, 6, 6, 0, -1, -6]


def test_conversion_beats_plain_rounding():
    w = random(64, 512, dtype=BF16).float()
    blocks = w.view(-1, 32)
    extreme = blocks.gather(1, blocks.abs().argmax(1, keepdim=True))
    row, power = w.abs().amax(1, keepdim=True), 2 ** (extreme.abs().log2().floor() - 2)
    plain = {
        "int8": (w / row * 127).round() * row / 127,
        "fp8": (w / row * 448).to(E4M3).float() * row / 448,
        "mxfp4": E2M1[(blocks[..., None] / power[..., None] - E2M1).abs().argmin(-1)] * power,
        "int4": (blocks / extreme * -8).round().clamp(-8, 7) * extreme / -8,
    }
    for name, rounded in plain.items():
        assert distance(quantize(w, name).dequantize(), w) < 0.98 * distance(rounded.view_as(w), w)


@in_each_format
def test_conversion_holds_at_any_size_of_weight(quantization):
    w = random(4, 200) * torch.tensor([[1e-25], [1e30], [1.0], [0.0]])
    result = vk.Linear(w, quantization=quantization, dtype=FP16).dequantized()
    assert all(distance(result[row], w[row]) < 0.14 for row in range(3))
    assert not result[3].any()


def ready_made():
    """The arguments of `quantized_weight`, and the weight that they define."""
    n, k = 131, 262
    signed, small, packed = octets(n, k).view(torch.int8), random(n, k).to(E4M3), octets(n, k // 2)
    by_row, by_block, by_group = random(n, 1), random(2, 3, dtype=BF16), random(n, 5, dtype=FP16)
    zeros, powers = octets(n, 5, below=16), octets(n, 9, below=9) + 120

    def spread(x, rows, columns):
        return x.float().repeat_interleave(rows, 0).repeat_interleave(columns, 1)[:n, :k]

    groups = {"block_shape": (1, 64)}
    yield ("int8", signed, by_row), {}, signed * by_row
    yield ("int8", signed, torch.tensor(0.5)), {}, signed * 0.5
    yield ("fp8", small, torch.tensor([3.0])), {}, small.float() * 3
    yield ("fp8", small, by_row[:, 0]), {}, small.float() * by_row
    yield ("fp8", small, torch.tensor(2.0)), {"block_shape": (2**70, 2**70)}, small.float() * 2
    blocks = small.float() * spread(by_block, 128, 128)
    yield ("fp8", small, by_block), {"block_shape": (128, 128)}, blocks
    yield ("mxfp4", packed, powers), {}, E2M1[nibbles(packed)] * 2 ** (spread(powers, 1, 32) - 127)
    symmetric = (nibbles(packed) - 8) * spread(by_group, 1, 64)
    yield ("int4", packed, by_group), groups, symmetric
    yield ("int4", packed, by_group), groups | {"in_features": k - 1}, symmetric[:, :-1]
    shifted = (nibbles(packed) - spread(zeros, 1, 64)) * spread(by_group, 1, 64)
    yield ("int4", packed, by_group, zeros), groups, shifted


@on_each_backend
@pytest.mark.parametrize(("arguments", "options", "expected"), list(ready_made()))
def test_a_quantized_weight_is_kept_as_it_is(backend, arguments, options, expected):
    layer = vk.Linear(vk.quantized_weight(*arguments, **options), backend=backend)
    assert torch.equal(layer.dequantized(), expected)
    x = random(3, expected.shape[1], dtype=BF16)
    assert distance(layer(x), x.float() @ expected.T) < 0.01


@in_each_format
@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_awkward_shapes_are_right_and_stay_on_the_cpp_kernels(quantization, dtype):
    x, ids = random(31, 128, dtype=dtype), torch.arange(31)[:, None] % 2
    linear = vk.Linear(random(31, 128, dtype=dtype), quantization=quantization)
    gate_up, down = random(2, 352, 128, dtype=dtype) / 11, random(2, 128, 176, dtype=dtype) / 13
    fused = vk.Experts(gate_up, down, quantization=quantization)
    plain = vk.Experts(*fused.dequantized(), dtype=dtype)
    assert distance(linear(x), x.float() @ linear.dequantized().T) < 0.01
    assert distance(*(layer(x, ids, torch.ones(31, 1)) for layer in (fused, plain))) < 0.02
    assert linear.backend == fused.backend == plain.backend != "reference"
    assert fused(x[:0], ids[:0], torch.ones(0, 1)).shape == (0, 128)
    assert not fused(x, ids - 1 - ids, torch.ones(31, 1)).any()
    with pytest.raises(ValueError, match="from -1 to 1, but has 2"):
        fused(x, ids + 1, torch.ones(31, 1))
    assert vk.notices() == []


@on_each_backend
def test_gate_and_up_keep_their_own_scales(backend):
    codes, down = random(1, 8, 16).to(E4M3), random(1, 16, 4).to(E4M3)
    gate_up = vk.quantized_weight("fp8", codes, torch.tensor([[[1.0], [8.0]]]), block_shape=(4, 16))
    layer = vk.Experts(gate_up, vk.quantized_weight("fp8", down, torch.ones(1)), backend=backend)
    x = random(3, 16, dtype=BF16)
    gate, up = (x.float() @ codes[0].float().T).chunk(2, 1)
    expected = (torch.nn.functional.silu(gate) * 8 * up) @ down[0].float().T
    assert distance(layer(x, [[0]] * 3, torch.ones(3, 1)), expected) < 0.01


def test_each_expert_may_have_one_scale():
    """There are as many experts as rows, so that scales along the wrong dimension would fit too."""
    packed, scales, zeros = octets(4, 4, 16), random(4), octets(4, below=16)
    expected = (nibbles(packed) - zeros.view(4, 1, 1)) * scales.view(4, 1, 1)
    assert torch.equal(vk.quantized_weight("int4", packed, scales, zeros).dequantize(), expected)


def test_a_row_that_is_one_group_joins_either_format():
    def weight(n, k):
        return vk.quantized_weight(
            "int4", octets(1, n, k // 2), random(1, n, 1), block_shape=(1, k)
        )

    gate_up, down = weight(128, 96), weight(96, 64)
    actual = vk.Experts(gate_up, down).dequantized()
    assert all(map(torch.equal, actual, (gate_up.dequantize(), down.dequantize())))


@on_each_backend
@pytest.mark.parametrize("quantization", [None, "fp8"])
@pytest.mark.parametrize(
    ("activation", "expected"),
    [("silu", 2500), (vk.ClampedSwiGLU(10, 1, 0), 100), ("swigluoai", 56)],
)
def test_gate_and_up_of_50_are_clamped(backend, quantization, activation, expected):
    ones = torch.ones(1, 2, 1, dtype=FP16)
    layer = vk.Experts(
        ones, ones[:, :1], activation=activation, quantization=quantization, backend=backend
    )
    assert float(layer(ones[0, :1] * 50, [[0]], ones[0, :1])) == pytest.approx(expected, rel=0.01)


@in_each_format
@on_each_backend
def test_an_infinite_activation_spoils_only_its_own_row(quantization, backend):
    layer = vk.Linear(random(5, 300, dtype=BF16), quantization=quantization, backend=backend)
    x = random(3, 300, dtype=BF16)
    expected = layer(x)
    x[1, 200] = torch.inf
    assert not layer(x)[1].isfinite().any()
    assert torch.equal(layer(x)[::2], expected[::2])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"quantization": "awq"}, ValueError, "unknown quantization 'awq'"),
        ({"codes": random(4, 32)}, ValueError, "codes must be torch.uint8"),
        ({"codes": octets(32)}, ValueError, "codes must be .*out_features"),
        ({"in_features": 62}, ValueError, "rows of 32 bytes do not hold 62 int4"),
        ({"scales": random(4, 2)}, ValueError, r"shape \[4, 1\].*pass block_shape"),
        ({"scales": random(3)}, ValueError, "scales must have shape"),
        ({"scales": random(4, 1) / 0}, ValueError, "scales has NaN or infinity"),
        ({"block_shape": 32}, ValueError, "block_shape must be"),
        ({"zero_points": octets(4, 2)}, ValueError, "the scales' shape"),
        ({"zero_points": octets(4, 1) | 32}, ValueError, "from 0 to 15"),
        ({"scales": random(4, 4), "block_shape": (1, 16)}, vk.UnsupportedError, "multiple of 32"),
        ({"quantization": "mxfp4"}, ValueError, "scales must be torch.uint8"),
        ({"quantization": "mxfp4", "scales": octets(4, 2) | 255}, ValueError, "scales has NaN"),
        ({"quantization": "fp8", "codes": (octets(4, 2) | 127).view(E4M3)}, ValueError, "has NaN"),
    ],
)
def test_a_bad_quantized_weight_is_refused(change, error, message):
    good = {"quantization": "int4", "codes": octets(4, 32), "scales": random(4, 1)}
    with pytest.raises(error, match=message):
        vk.quantized_weight(**good | change)


def test_layers_refuse_what_they_would_have_to_change():
    ready = vk.quantized_weight("int4", octets(1, 4, 2), random(1, 4, 1))
    with pytest.raises(ValueError, match="already int4, and is not converted to int8"):
        vk.Linear(ready[0], quantization="int8")
    with pytest.raises(ValueError, match="as down is, not int4"):
        vk.Experts(ready, random(1, 4, 2))
    for value in (torch.nan, -torch.inf, torch.finfo(BF16).max):
        with pytest.raises(ValueError, match="weight has NaN or infinity, or values near it"):
            vk.Linear(torch.full((4, 4), value, dtype=BF16), quantization="mxfp4")
    for index in ((0, 0, 0), (..., slice(2)), (0, 0)):
        with pytest.raises(IndexError, match="whole rows"):
            ready[index]
    with pytest.raises(ValueError, match="limit must be positive"):
        vk.ClampedSwiGLU(limit=float("nan"))
