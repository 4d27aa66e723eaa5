"""Error feedback, beside the method as it was published and beside plain rounding."""

import pytest
import torch

from verikern.engine.quantizing import rounding
from verikern.engine.quantizing.moments import moments_of
from verikern.engine.quantizing.rounding import to_nearest, with_feedback
from verikern.reference.formats.weight_codes import INT4, INT8
from verikern.reference.formats.weight_formats import WeightFormat
from verikern.reference.ops.quantize import quantize

FORMAT = WeightFormat(INT4, 32, torch.bfloat16)


def randn(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def correlated(tokens, width, seed):
    mixing = randn(width, width, seed=99) * torch.logspace(0, -2, width)[:, None]
    return randn(tokens, width, seed=seed) @ mixing


def rounded(weight, x, format=FORMAT):
    return with_feedback(weight[None], moments_of(x).damped()[None], format)[0]


def test_the_codes_are_those_of_gptq_by_its_inverse_moments(monkeypatch):
    monkeypatch.setattr(rounding, "_MOST_RESIZED", 0)  # so that these are the scales it rounded by
    weight, moments = randn(40, 96), moments_of(correlated(500, 96, 1)).damped()
    ours = with_feedback(weight[None], moments[None], FORMAT)[0]
    scales, importance = ours.scales.double().repeat_interleave(32, 1), moments.diagonal()
    of_group = importance.view(3, 32).sum(1).repeat_interleave(32)
    left, inverse, codes = weight.double(), moments.double().inverse(), torch.empty(40, 96)
    for j in sorted(range(96), key=lambda j: (-of_group[j], -importance[j])):
        codes[:, j] = INT4.nearest(left[:, j] / scales[:, j])
        step = inverse[j] / inverse[j, j]
        left -= (left[:, j] - codes[:, j] * scales[:, j])[:, None] * step
        inverse = inverse - inverse[:, j, None] * step
    assert torch.equal(INT4.decode(ours.codes), codes)


def test_other_tokens_products_change_less_than_under_conversion():
    weight, unseen = randn(64, 160), correlated(1000, 160, 2)
    ours, plain = rounded(weight, correlated(4000, 160, 1)), quantize(weight, "int4")
    errors = [((one.dequantize() - weight) @ unseen.T).square().sum() for one in (ours, plain)]
    assert errors[0] < 0.5 * errors[1]


@pytest.mark.parametrize("tokens", [0, 1, 5])
def test_few_tokens_do_no_harm(tokens):
    weight = randn(64, 128)
    ours, plain = rounded(weight, correlated(tokens, 128, 1)), quantize(weight, "int4")
    assert (ours.dequantize() - weight).norm() < 1.05 * (plain.dequantize() - weight).norm()


def test_rows_keep_their_size():
    weight = randn(200, 256)
    values = rounded(weight, randn(600, 256, seed=1)).dequantize()
    assert (values * weight).sum() / weight.square().sum() == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_zeros_tiny_weights_and_dead_or_huge_features(dtype):
    weight, x = randn(8, 64), randn(100, 64, seed=1)
    weight[0], weight[1, :32], weight[2], x[:, :40], x[:, 50] = 0, 0, 1e-30, 0, 1e6
    eight = to_nearest(weight, WeightFormat(INT8, 0, dtype))
    for one, error in ((rounded(weight, x, WeightFormat(INT4, 32, dtype)), 0.2), (eight, 0.01)):
        values = one.dequantize()
        assert not values[0].any() and (values - weight).norm() < error * weight.norm()
