"""The benchmark's bookkeeping and baselines, and the memory target. Nothing here asserts a time."""

import json

import pytest
import torch
from tiny_models import TIERS

import verikern as vk
from verikern.bench import sampler as bench
from verikern.reference.sampling.sampling_params import SamplingParams
from verikern.registry.threads import forced_threads

CPU = torch.device("cpu")


def test_every_target_is_reported(monkeypatch):
    monkeypatch.setattr(bench, "_SECONDS_PER_TIMING", 0)
    results = json.loads(json.dumps(bench.run("cpu", "reference", rows=2, vocab_size=300)))
    assert {r["case"] for r in results} == {"greedy", "plain", "top-p 0.9"}
    assert bench.format(results).count("MISSED") == sum(not r["met"] for r in results) > 0


def test_the_sorted_baseline_draws_from_the_nucleus():
    torch.manual_seed(0)
    logits = torch.tensor([0.07, 0.6, 0.33]).log().expand(300, 3)
    assert set(bench._sorted_top_p(logits).flatten().tolist()) == {1, 2}


@pytest.mark.parametrize("tier", TIERS)
def test_a_demanding_batch_stays_under_the_memory_target(tier):
    row = torch.randn(bench.VOCAB_SIZE, generator=torch.Generator().manual_seed(0))
    logits = row.bfloat16().expand(bench.ROWS, -1)
    params = SamplingParams(top_k=50, top_p=0.9, logit_bias={3: 1.0}, logprobs=5)
    limit = bench.MEMORY_TARGET_MIB * 2**20
    with forced_threads(2):
        assert bench._extra_bytes(lambda: vk.sample(logits, params, backend=tier), CPU) < limit
    assert bench._extra_bytes(lambda: logits.float().sum(), CPU) > limit
