"""Inputs that have broken other samplers, on every backend."""

import json
import math

import pytest
import torch

from verikern.accelerated.cpu.memory import lazy_zeros
from verikern.reference.sampling import noise
from verikern.reference.sampling.sample_row import SampleRow
from verikern.reference.sampling.sampling_params import SamplingParams

KEPT = {"logprobs": -1, "logprobs_mode": "processed_logprobs"}


@pytest.mark.parametrize("rows", [1, 8])
def test_top_k_keeps_exactly_k_and_the_lowest_ids(backend, rows):
    params = [SamplingParams(top_k=2, seed=row, **KEPT) for row in range(rows)]
    output = backend.sample([[1.0, 1.0, 1.0, 0.0]] * rows, params)
    assert [set(report) for report in output.logprobs] == [{0, 1}] * rows
    assert set(output.token_ids.tolist()) <= {0, 1}


def test_top_p_breaks_ties_by_lowest_id(backend):
    output = backend.sample([[0.0, -0.0, 0.0, 0.0]], SamplingParams(top_p=0.5, seed=3, **KEPT))
    assert {t: e.logprob for t, e in output.logprobs[0].items()} == pytest.approx(
        {0: math.log(0.5), 1: math.log(0.5)}
    )


@pytest.mark.parametrize("settings", [{"temperature": 0}, {"top_p": 0.5, "logprobs": 0}])
def test_a_row_with_no_valid_token_fails_alone(backend, settings):
    logits = [[math.nan, 50.0, 0.0], [math.nan] * 3, [-math.inf] * 3]
    output = backend.sample(logits, SamplingParams(seed=0, **settings))
    assert output.token_ids.tolist() == [1, -1, -1]
    assert output.logprobs[1:] == [None, None]


@pytest.mark.parametrize(
    ("dtype", "temperature"),
    [(torch.float16, 1e-4), (torch.float32, 1e-38), (torch.float32, 5e-324)],
)
def test_a_tiny_temperature_overflows_nothing(backend, dtype, temperature):
    logits = torch.tensor([[11, 3], [3, 11]], dtype=dtype)
    assert backend.tokens(logits, SamplingParams(temperature=temperature, seed=0)) == [0, 1]


def test_a_tiny_temperature_is_not_raised(backend):
    report = backend.sample([[0.0, -1e-4]], SamplingParams(temperature=1e-4, **KEPT)).logprobs[0]
    assert report[0].logprob - report[1].logprob == pytest.approx(1)


def test_a_subnormal_top_p_keeps_the_best_token_when_subnormals_are_flushed(fused):
    params = SamplingParams(top_p=5e-324, seed=0)
    torch.set_flush_denormal(True)
    try:
        assert fused.tokens([[0.0, 0.1, 0.0]], params) == [1]
    finally:
        torch.set_flush_denormal(False)


def test_a_token_follows_its_seed_and_not_its_row(backend):
    def tokens(*seeds):
        return backend.tokens(torch.zeros(len(seeds), 999), [SamplingParams(seed=s) for s in seeds])

    one, two = tokens(1, 2)
    assert one != two
    assert (tokens(2, 1), tokens(1), tokens(2)) == ([two, one], [one], [two])


@pytest.mark.parametrize("bits", [0, 2**32 - 1])
@pytest.mark.parametrize(
    ("use", "number"), [(noise.SHORTEST_WAIT, 0), (noise.EXTRA_WAIT, 0), (noise.EXTRA_WAIT, 1)]
)
def test_extreme_random_bits_give_finite_noise(backend, monkeypatch, bits, use, number):
    # A low half equal to the counter makes the first scramble 0, so the high half is the input of
    # the second. 0x331DA083 is the one input that scrambles to all ones.
    key = (0x331DA083 if bits else 0) << 32 | 4 * number + use
    assert noise.random_bits(key, use, torch.tensor(number)) == bits
    assert noise.gumbel(key, 2, torch.device("cpu")).isfinite().all()
    monkeypatch.setattr(SampleRow, "key", key)
    logits = [[0.0, -math.inf], [-math.inf, 0.0], [0.0, -40.0], [-40.0, 0.0]]
    assert backend.tokens(logits, SamplingParams(seed=0)) == [0, 1, 0, 1]


def test_a_row_stride_of_two_to_the_30(backend):
    rows, stride, vocab_size = 3, 2**30, 200
    count = (rows - 1) * stride + vocab_size
    if backend.device.type == "cpu":
        storage = lazy_zeros(2 * count).view(torch.bfloat16)
    else:
        storage = torch.empty(count, dtype=torch.bfloat16, device=backend.device)
    logits = storage.as_strided((rows, vocab_size), (stride, 1))
    logits.copy_(torch.randn(rows, vocab_size, generator=torch.Generator().manual_seed(0)))
    params = SamplingParams(seed=5, logprobs=0)
    together, alone = backend.sample(logits, params), backend.sample(logits[-1:].clone(), params)
    assert together.token_ids[-1] == alone.token_ids[0]
    assert together.logprobs[-1] == alone.logprobs[0] != together.logprobs[0]


def test_dropped_tokens_are_not_reported(backend):
    params = SamplingParams(top_k=1, logprobs=5, logprobs_mode="processed_logprobs")
    report = backend.sample([[0.0, 2.0, 1.0]], params).logprobs[0]
    assert json.dumps({t: e.logprob for t, e in report.items()}, allow_nan=False) == '{"1": 0.0}'
