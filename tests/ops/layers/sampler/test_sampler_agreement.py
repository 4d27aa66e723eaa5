"""The fused samplers against the reference, on random requests, and their invariance."""

import math
import random
from array import array

import numpy as np
import pytest
import torch

from verikern.accelerated.native import abi
from verikern.accelerated.sampling import PLAN_FIELDS, REPORT_FIELDS
from verikern.reference.sampling import noise
from verikern.reference.sampling.sample_row import SampleRow
from verikern.reference.sampling.sampling_params import SamplingParams
from verikern.registry.threads import forced_threads

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
FULL_VOCAB = 151936


def random_logits(rng, rows, vocab_size):
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    logits = torch.randn(rows, vocab_size, generator=generator) * rng.choice([0, 0.1, 1, 5, 100])
    if rng.random() < 0.3:
        logits = logits.round()
    for special in (math.nan, -math.inf, math.inf):
        if rng.random() < 0.15:
            share = rng.choice([0.01, 0.5, 0.99])
            logits[torch.rand(logits.shape, generator=generator) < share] = special
    return logits.to(rng.choice(DTYPES))


def random_row(rng, vocab_size):
    def ids(count):
        return rng.choices(range(vocab_size), k=count)

    choices = {
        "temperature": rng.choice([0, 1e-30, 0.3, 1.7]),
        "top_k": rng.choice([1, 2, 20, 500]),
        "top_p": rng.choice([1e-9, 0.1, 0.5, 0.9]),
        "min_p": rng.choice([0.01, 0.5, 1]),
        "repetition_penalty": rng.choice([0.5, 1.3]),
        "frequency_penalty": 0.3,
        "presence_penalty": -0.7,
        "logit_bias": {token: rng.uniform(-5, 5) for token in ids(9)},
        "allowed_token_ids": ids(rng.choice([1, 5, 900])),
        "min_tokens": rng.choice([3, 9]),
        "logprobs_mode": "processed_logprobs",
    }
    params = SamplingParams(
        **{name: value for name, value in choices.items() if rng.random() < 0.35},
        logprobs=rng.choice([None, 0, 1, 5, -1 if vocab_size < 2000 else 20]),
        stop_token_ids=ids(2),
        seed=rng.getrandbits(64),
    )
    output = ids(3) * 2
    words = [ids(1), output[-1:] + ids(1), output[:2] + ids(1)] if rng.random() < 0.2 else ()
    row = SampleRow(params, vocab_size, ids(300), index=rng.randrange(3), bad_word_ids=words)
    for token in output:
        row.append(token)
    if rng.random() < 0.4:
        row.mask = random_mask(rng, vocab_size)
    return row


def random_mask(rng, vocab_size):
    size, share = -(-vocab_size // 8), rng.choice([0, 0.01, 0.5, 0.99, 1])
    bits = np.random.default_rng(rng.getrandbits(32)).random(8 * size) < share
    return np.packbits(bits).tobytes()


def assert_same_reports(actual, expected, context):
    def ranks(report):
        return report and [(token, entry.rank) for token, entry in report.items()]

    def values(report):
        return [entry.logprob for entry in (report or {}).values()]

    for ours, theirs in zip(actual, expected, strict=True):
        assert ranks(ours) == ranks(theirs), context
        assert values(ours) == pytest.approx(values(theirs), rel=1e-12, abs=6e-6), context


def assert_agrees(backend, reference, logits, rows, context):
    actual, expected = backend.run(logits, rows), reference.run(logits, rows)
    assert actual.token_ids.tolist() == expected.token_ids.tolist(), context
    assert_same_reports(actual.logprobs, expected.logprobs, context)


def test_random_requests(fused, reference):
    for seed in range(12 if fused.name == "triton" else 100):
        rng = random.Random(seed)
        vocab_size = rng.choice([1, 2, 5, 127, 128, 129, 1000, 4097, 9000])
        rows = [random_row(rng, vocab_size) for _ in range(3)]
        assert_agrees(fused, reference, random_logits(rng, 3, vocab_size), rows, f"seed {seed}")


@pytest.mark.parametrize("spread", [1, 5])
def test_a_large_vocabulary(fused, reference, spread):
    vocab_size = 262145 if fused.name == "triton" else FULL_VOCAB  # Triton's spans end at 262,144
    settings = [{"temperature": 0}, {}, {"top_p": 0.9}, {"top_k": 50, "top_p": 0.3, "logprobs": 2}]
    rows = [SampleRow(SamplingParams(seed=7, **each), vocab_size) for each in settings]
    logits = spread * torch.randn(4, vocab_size, generator=torch.Generator().manual_seed(spread))
    logits[0, -1] = 99
    assert_agrees(fused, reference, logits.bfloat16(), rows, "")


@pytest.mark.parametrize("top", [0, 4, -1])
def test_logprobs_of_given_tokens(costly_backend, top):
    logits = torch.tensor([[0.0, math.log(3), math.nan], [-math.inf] * 3, [1.0, 1.0, -math.inf]])
    sampler = costly_backend.sampler(logits)
    reports = sampler.logprobs(logits.to(costly_backend.device), [0, 1, 2], top)
    expected = [{0: (0.25, 2)}, {1: (0.0, 2)}, {2: (0.0, 3)}]
    if top:
        expected[0] |= {1: (0.75, 1)}
        expected[2] |= {0: (0.5, 1), 1: (0.5, 2)}
    for report, wanted in zip(reports, expected, strict=True):
        assert {t: (round(math.exp(e.logprob), 6), e.rank) for t, e in report.items()} == wanted


def test_results_are_the_same_in_any_batch_and_at_any_thread_count(tier):
    rng = random.Random(0)
    logits = 3 * torch.randn(24, 9000, generator=torch.Generator().manual_seed(0))
    rows = [random_row(rng, 9000) for _ in logits]
    before = logits.clone()
    with forced_threads(1):
        alone = [tier.run(x[None].clone(), [row]) for x, row in zip(logits, rows, strict=True)]
    for threads in (1, 2, 5):
        with forced_threads(threads):
            together = tier.run(logits, rows)
        assert together.token_ids.tolist() == [int(each.token_ids) for each in alone]
        assert together.logprobs == [each.logprobs[0] for each in alone]
    assert torch.equal(logits, before)


def test_the_plan_is_laid_out_as_the_header_says():
    def names(struct):
        return tuple(name for name, _ in abi.STRUCTS[struct]._fields_)

    assert (names("SamplePlan"), names("SampleReport")) == (PLAN_FIELDS, REPORT_FIELDS)
    assert abi.CONSTANTS["kSampleBlock"] == noise.BLOCK


@pytest.mark.parametrize("ids", [[-1, 2], [1, 10], [2, 1]])
def test_native_code_checks_the_edit_table(tier, ids):
    row = SampleRow(SamplingParams(logit_bias={1: 1.0, 2: 1.0}), 10)
    row.edits.ids = array("i", ids)
    with pytest.raises(ValueError, match="out of range"):
        tier.run(torch.zeros(1, 10), [row])


def test_each_bit_of_a_mask_is_its_own_tokens(costly_backend):
    tokens = [0, 7, 8, 31, 32, 127, 128, 258] if costly_backend.name == "triton" else range(259)
    rows = [SampleRow(SamplingParams(seed=1), 259) for _ in tokens]
    for row, token in zip(rows, tokens, strict=True):
        row.mask = (1 << token).to_bytes(33, "little")
    assert costly_backend.run(torch.zeros(len(rows), 259), rows).token_ids.tolist() == list(tokens)


def test_a_mask_of_the_wrong_size_reaches_no_kernel(tier):
    row = SampleRow(SamplingParams(), 200)
    with pytest.raises(ValueError, match="25 bytes"):
        row.mask = bytes(24)
    row._mask = bytes(16)
    with pytest.raises(ValueError, match="out of range"):
        tier.run(torch.zeros(1, 200), [row])
