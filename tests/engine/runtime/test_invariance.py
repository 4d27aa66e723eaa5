"""The invariance contract: on a C++ tier, how a request is run does not change one bit of it."""

import pytest
from tiny_models import TIERS, assert_idle, generate, random_ids

import verikern as vk
from verikern.registry.threads import forced_threads

SHARED = random_ids(70)
PROMPTS = [
    random_ids(1, seed=1),
    random_ids(31, seed=2),
    SHARED + random_ids(5, seed=3),
    SHARED + random_ids(26, seed=4),
    random_ids(290, seed=5),
]
PARAMS = {"temperature": 0.8, "seed": 7, "max_tokens": 36, "ignore_eos": True, "logprobs": 3}
QUICK = [
    ("dense", "bfloat16", "auto"),
    ("hybrid", "bfloat16", "int8"),
    ("moe", "float16", "fp8"),
    ("hybrid", "bfloat16", "turboquant_3bit_nc"),
    ("gpt_oss", "bfloat16", "auto", "int4"),
    ("conv_moe", "bfloat16", "fp8"),
    ("delta_moe", "bfloat16", "auto"),
    ("latent", "bfloat16", "fp8", "int8"),
]
SLOW = [
    ("latent", "float16", "auto"),
    ("gpt_oss", "float16", "int8"),
    ("borrowing", "bfloat16", "int8"),
    ("borrowing", "bfloat16", "fp8", "int8"),
    ("side_by_side", "bfloat16", "auto", "int4"),
    ("ungated", "bfloat16", "auto", "int8"),
    ("moe", "bfloat16", "auto"),
    ("conv", "float16", "turboquant_4bit_nc", "int8"),
    ("sandwich", "bfloat16", "fp8", "int8"),
    ("grouped", "float16", "auto"),
    ("growing", "bfloat16", "fp8"),
    ("delta", "float16", "turboquant_k8v4", "int4"),
    ("mamba", "bfloat16", "fp8", "int4"),
    ("shared", "bfloat16", "auto", "int8"),
    ("partial", "bfloat16", "turboquant_4bit_nc"),
    ("hybrid", "bfloat16", "auto"),
    ("hybrid", "float16", "turboquant_k8v4"),
    ("gpt_oss", "bfloat16", "fp8", "mxfp4"),
    ("moe", "float16", "auto", "int8"),
    ("dense", "bfloat16", "auto", "fp8"),
]
CASES = [
    pytest.param((tier, *case), marks=[pytest.mark.slow] if case in SLOW else [])
    for tier in TIERS
    for case in QUICK + SLOW
]


class Subject:
    """A model on one tier, and what each prompt gives alone, in one chunk, on one thread."""

    def __init__(self, folder, tier, dtype, kv_cache_dtype, quantization=None):
        self._arguments = {"backend": tier, "dtype": dtype, "kv_cache_dtype": kv_cache_dtype}
        self._arguments["quantization"] = quantization
        self._folder = folder
        llm = self.llm()
        ran = {s.require().backend for s in llm._engine.plan.selections}
        assert ran == {tier}
        with forced_threads(1):
            self.alone = [generate(llm, [p], prompt_logprobs=1, **PARAMS)[0] for p in PROMPTS]

    def llm(self, **options):
        options = {"enable_prefix_caching": False, "max_model_len": 330} | options
        return vk.LLM(self._folder, **self._arguments, **options)

    def check(self, llm, prompt_logprobs=1):
        results = generate(llm, PROMPTS, prompt_logprobs=prompt_logprobs, **PARAMS)
        for result, alone in zip(results, self.alone, strict=True):
            assert len(result.outputs[0].logprobs) == PARAMS["max_tokens"]
            assert result.outputs == alone.outputs
            if prompt_logprobs:
                assert len(result.prompt_logprobs) == len(result.prompt_token_ids)
                assert result.prompt_logprobs == alone.prompt_logprobs
        assert_idle(llm)
        return results


@pytest.fixture(scope="module", params=CASES, ids="-".join)
def subject(request, tiny):
    tier, kind, *formats = request.param
    return Subject(tiny(kind), tier, *formats)


def test_in_a_batch(subject):
    subject.check(subject.llm())


def test_on_more_threads(subject):
    llm = subject.llm()
    with forced_threads(3):
        subject.check(llm)


@pytest.mark.parametrize("chunk", [pytest.param(1, marks=pytest.mark.slow), 7, 33])
def test_in_chunks(subject, chunk):
    subject.check(subject.llm(max_num_batched_tokens=chunk, max_num_seqs=3))


def test_after_prefix_hits(subject):
    llm = subject.llm(enable_prefix_caching=True)
    size = llm._engine.plan.cache.block_size
    for common in ([0, 0, 0, 70, 0], [0, 30, 74, 95, 289]):
        cached = [tokens // size * size for tokens in common]
        assert [r.num_cached_tokens for r in subject.check(llm, None)] == cached


@pytest.mark.parametrize("prefix_caching", [False, True])
def test_after_preemption(subject, prefix_caching):
    kv, chunk = subject.llm()._engine.plan.cache, 64
    # With large states, the least pool never admits more requests than it can finish.
    for spare in range(0, 40, 4):
        llm = subject.llm(
            kv_cache_memory_bytes=(kv.blocks_for(330, chunk) + spare) * kv.block_bytes,
            max_num_batched_tokens=chunk,
            enable_prefix_caching=prefix_caching,
        )
        subject.check(llm)
        if llm._engine.scheduler.preemptions:
            break
    assert llm._engine.scheduler.preemptions


@pytest.mark.parametrize("tier", TIERS)
def test_a_token_scores_the_same_when_generated_and_when_in_a_prompt(tiny, tier):
    llm = vk.LLM(tiny("hybrid"), backend=tier)
    (generated,) = generate(llm, [SHARED], **PARAMS)[0].outputs
    (scored,) = generate(llm, [SHARED + generated.token_ids], max_tokens=1, prompt_logprobs=3)
    assert scored.prompt_logprobs[0] is None
    assert scored.prompt_logprobs[len(SHARED) :] == generated.logprobs
