"""Each block type against the dequantizer of the `gguf` package."""

import pytest
import torch
from gguf import GGML_QUANT_SIZES, quants
from gguf import GGMLQuantizationType as Type

import verikern as vk
from verikern.accelerated.cpu.panels import Panels
from verikern.conformance.records.shared.values import EVERY_FORMAT
from verikern.engine.checkpoint.gguf.blocks import format_of, is_native, read_rows
from verikern.reference.formats.weight_formats import QuantizedWeight

NATIVE = "Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4".split()  # noqa: SIM905
ROWS, WIDTH = 37, 768


def random_rows(type):
    """Any bytes, but for those blocks whose values are not ordinary numbers."""
    weights, nbytes = GGML_QUANT_SIZES[type]
    count, rng = ROWS * WIDTH // weights, torch.Generator().manual_seed(0)
    blocks = torch.randint(256, (3 * count, nbytes), dtype=torch.uint8, generator=rng)
    largest = values_in(blocks, type).abs().amax(1)
    return blocks[(largest > 1e-30) & (largest < 1e6)][:count].reshape(ROWS, -1)


def values_in(raw, type):
    return torch.from_numpy(quants.dequantize(raw.numpy(), type))


pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.mark.parametrize("name", [*NATIVE, "Q3_K"])
def test_values_are_the_owners_bit_for_bit(name):
    raw = random_rows(type := Type[name])
    weight, bits = read_rows(type, raw), values_in(raw, type).view(torch.int32)
    assert weight.format == format_of(type) and weight.shape == (ROWS, WIDTH)
    assert torch.equal(weight.dequantize().view(torch.int32), bits)
    assert torch.equal(vk.Linear(weight).dequantized().view(torch.int32), bits)


@pytest.mark.parametrize("name", NATIVE)
def test_a_native_type_is_under_conformance_and_takes_about_its_own_memory(name):
    format, (weights, nbytes) = format_of(Type[name]), GGML_QUANT_SIZES[Type[name]]
    assert is_native(Type[name]) and format.kind in {one.kind for one in EVERY_FORMAT}
    packed = Panels(1, 64, WIDTH, torch.bfloat16, format).data.numel()
    assert 1 <= packed / (64 * WIDTH // weights * nbytes) <= 1.03


@pytest.mark.parametrize("name", ["Q2_K", "IQ3_S", "TQ2_0"])
def test_another_type_is_rounded_to_eight_bits(name):
    raw = random_rows(type := Type[name])
    exact, ours = values_in(raw, type), read_rows(type, raw).dequantize()
    assert not is_native(type)
    assert ((ours - exact).abs() <= exact.abs().amax(1, keepdim=True) / 200).all()


@pytest.mark.parametrize("name", ["Q8_0", "Q5_1", "Q4_K", "Q6_K"])
def test_columns_are_cut_and_joined_without_a_change(name):
    weight = read_rows(Type[name], random_rows(Type[name]))
    halves = [weight.columns(range(256, WIDTH)), weight.columns(range(256))]
    swapped = QuantizedWeight.joined(halves, 1).dequantize()
    assert torch.equal(swapped, weight.dequantize().roll(-256, 1))
    assert torch.equal(halves[1].columns(range(96, 160)).dequantize(), swapped[:, 608:672])


@pytest.mark.parametrize("name", ["Q4_1", "Q6_K", "MXFP4"])
def test_a_scale_that_is_no_number_is_refused(name):
    with pytest.raises(ValueError, match="NaN"):
        read_rows(Type[name], torch.full_like(random_rows(Type[name]), 0xFF))
