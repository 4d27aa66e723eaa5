"""Seeded chi-square tests against probabilities that are worked out here."""

import math

import pytest
import torch

from verikern.reference.sampling import noise
from verikern.reference.sampling.sample_row import SampleRow
from verikern.reference.sampling.sampling_params import SamplingParams

CPU = torch.device("cpu")
DRAWS = {"reference": 500, "triton": 100}


def assert_fits(cells, probabilities):
    """Fails at p < 1e-4. Cells that expect under five draws are pooled."""
    counts = cells.bincount(minlength=len(probabilities)).double()
    expected = probabilities.double() / probabilities.sum() * len(cells)
    assert not counts[expected == 0].any(), "an impossible token was drawn"
    rare = expected < 5
    counts, expected = (torch.cat([x[~rare], x[rare].sum()[None]]) for x in (counts, expected))
    terms = ((counts - expected) ** 2 / expected)[expected > 0]
    p_value = torch.special.gammaincc(torch.tensor((len(terms) - 1) / 2), terms.sum() / 2)
    assert p_value > 1e-4, f"chi-square {terms.sum():.1f} over {len(terms)} cells"


def draw(backend, logits, count, **settings):
    params = SamplingParams(seed=1234, **settings)
    logits = logits.to(backend.device).expand(count, -1)
    return backend.sample(logits, params, positions=range(count)).token_ids.cpu()


def test_the_test_rejects_a_slightly_wrong_distribution():
    tokens = torch.tensor([0] * 10400 + [1] * 9600)
    with pytest.raises(AssertionError, match="chi-square"):
        assert_fits(tokens, torch.ones(2))


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, [8, 4, 4, 2, 1, 1]),
        ({"temperature": 0.5}, [64, 16, 16, 4, 1, 1]),
        ({"top_k": 2}, [8, 4, 0, 0, 0, 0]),
        ({"top_p": 0.7}, [8, 4, 4, 0, 0, 0]),
        ({"top_k": 3, "top_p": 0.7}, [8, 4, 0, 0, 0, 0]),
        ({"min_p": 0.2, "logit_bias": {299: math.log(3)}}, [8, 4, 4, 2, 0, 3]),
    ],
    ids=str,
)
def test_tokens_come_at_their_exact_rates(costly_backend, settings, weights):
    interpreted = costly_backend.name == "triton" and costly_backend.device == CPU
    if interpreted and set(settings) not in ({"temperature"}, {"top_p"}):
        pytest.skip("the interpreter is slow, and other tests hold what this keeps to be exact")
    ids = [130, 3, 4, 127, 200, 299]  # some share a block of noise, and some do not
    logits, exact = torch.full((300,), -math.inf), torch.zeros(300)
    logits[ids], exact[ids] = torch.tensor([8, 4, 4, 2, 1, 1]).log(), torch.tensor(weights).float()
    assert_fits(
        draw(costly_backend, logits, DRAWS.get(costly_backend.name, 10000), **settings), exact
    )


def test_every_token_of_a_dense_row_comes_at_its_rate(tier):
    logits = torch.randn(700, generator=torch.Generator().manual_seed(0)).bfloat16()
    assert_fits(draw(tier, logits, 30000), logits.double().softmax(0))


def test_a_long_tail_of_rare_tokens_gets_its_share(tier):
    """Each has a probability of 2^-23, where fp32 uniforms near 1 would have run out."""
    logits = torch.full((151936,), -16.0, dtype=torch.bfloat16)
    logits[0] = 0
    tail = (len(logits) - 1) * math.exp(-16)
    assert_fits(draw(tier, logits, 4000).clamp(max=1), torch.tensor([1, tail]))


def test_short_waits_keep_their_precision():
    bits = torch.tensor([0, 1, 1000])
    assert noise.exponential(bits).tolist() == pytest.approx(((bits + 0.5) / 2**32).tolist(), 1e-6)


def test_noise_is_gumbel_and_independent_within_a_block():
    gumbel = noise.gumbel(noise.completion_key(0, 0), 2**19, CPU)
    uniform = (-(-gumbel).exp()).exp()
    assert_fits((uniform * 1000).long(), torch.ones(1000))
    left, right = (uniform * 16).long().view(-1, 2).T
    assert_fits(left * 16 + right, torch.ones(256))
    # What would show a flaw in the construction by blocks: each block's two best.
    best, second = uniform.view(-1, noise.BLOCK).topk(2).values.T
    levels = best**noise.BLOCK, (second / best) ** (noise.BLOCK - 1)
    assert_fits((levels[0] * 8).long() * 8 + (levels[1] * 8).long(), torch.ones(64))


@pytest.mark.parametrize("varied", ["seed", "index", "position"])
def test_neighbouring_keys_draw_independently(tier, varied):
    rows, params = [], SamplingParams()
    for number in range(6000):
        key = {"seed": 0, "index": 0, "position": 0, varied: number}
        rows.append(SampleRow(params, 8, index=key["index"], seed=key["seed"]))
        rows[-1].position = key["position"]
    first, second = tier.run(torch.zeros(len(rows), 8), rows).token_ids.view(-1, 2).T
    assert_fits(first * 8 + second, torch.ones(64))
