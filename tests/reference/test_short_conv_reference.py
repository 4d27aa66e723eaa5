"""The short convolution means what LFM2's does in transformers."""

import pytest
import torch
from transformers.models.lfm2.modeling_lfm2 import Lfm2Config, Lfm2ShortConv

from verikern.reference.ops.short_conv import ShortConvSpec, short_conv


@pytest.mark.parametrize(("taps", "bias"), [(2, True), (3, False), (5, True)])
@torch.no_grad()
def test_chunks_that_share_a_state_give_what_transformers_gives_at_once(taps, bias):
    torch.manual_seed(0)
    config = Lfm2Config(hidden_size=32, conv_L_cache=taps, conv_bias=bias, num_hidden_layers=1)
    layer, hidden = Lfm2ShortConv(config, 0), torch.randn(12, 32)
    weight, states = layer.conv.weight[:, 0].T, torch.full((1, taps - 1, 32), torch.nan)
    outputs = []
    for chunk in layer.in_proj(hidden).split([1, 6, 1, 4]):
        in_gate, out_gate, x = chunk.chunk(3, dim=1)
        saves = torch.tensor([-1] * (len(x) - 1) + [0])
        indices = torch.tensor([0 if outputs else -1]), saves, torch.tensor([len(x)])
        outputs.append(short_conv(x, in_gate, out_gate, weight, layer.conv.bias, states, *indices))
    torch.testing.assert_close(layer.out_proj(torch.cat(outputs)), layer(hidden[None])[0])


@pytest.mark.parametrize(
    ("loads", "saves", "lengths", "message"),
    [
        ([0, 2], [0, -1], [1, 1], "loads has a slot out of range"),
        ([0, 1], [0, -2], [1, 1], "saves has a slot out of range"),
        ([0, 1], [0, -1], [1, 2], "add up to the 2 tokens"),
        ([0, 1], [0, -1], [3, -1], "must be lengths"),
    ],
)
def test_a_bad_index_is_refused_before_a_state_is_written(loads, saves, lengths, message):
    x, states = torch.ones(2, 4), torch.zeros(2, 1, 4)
    with pytest.raises(ValueError, match=message):
        short_conv(x, x, x, x, None, states, *map(torch.tensor, (loads, saves, lengths)))
    assert not states.any()


def test_one_tap_is_refused():
    with pytest.raises(ValueError, match="at least 2 taps"):
        ShortConvSpec(8, 1, torch.bfloat16)
