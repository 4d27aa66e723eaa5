"""Speculation changes no bit, whatever is drafted."""

import random

import pytest
from tiny_models import TIERS, assert_idle, generate, random_ids

import verikern as vk
from verikern.cli.flag_values import speculation as read_flag
from verikern.engine.runtime.guesses import Guess, Guesser
from verikern.engine.runtime.request import Completion

LOOP = random_ids(9) * 5
KINDS = ["moe", "hybrid", "delta_moe"]
KINDS += [pytest.param(k, marks=pytest.mark.slow) for k in ("conv", "mamba", "latent", "borrowing")]
SETTINGS = [
    {"temperature": 0},
    {"temperature": 0.9, "top_p": 0.9, "logprobs": 2, "n": 2},
    {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "min_tokens": 20, "logprobs": 0},
    {"stop": ["e", "th"], "bad_words": ["a"], "prompt_logprobs": 1},
    {"structured_outputs": vk.StructuredOutputsParams(regex=r"(name: [a-d]{3}; ){6}")},
]


def watched(llm):
    steps = []
    llm._engine.observers.append(steps.append)
    return lambda name: sum(getattr(step, name) for step in steps)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_results_are_the_same_bits_with_any_drafts(tiny, kind, seed, monkeypatch):
    rng = random.Random(seed)
    prompts = [
        {"prompt_token_ids": random_ids(rng.randint(1, 70), i)} for i in range(len(SETTINGS))
    ]
    params = [vk.SamplingParams(seed=seed, max_tokens=rng.randint(40, 90), **s) for s in SETTINGS]
    options = {"backend": TIERS[-1], "dtype": "bfloat16", "max_model_len": 150}
    options["kv_cache_dtype"] = "fp8" if seed else "auto"
    plain = vk.LLM(tiny(kind), speculative_config=None, **options)
    expected = plain.generate(prompts, params, use_tqdm=False)
    futures = {
        (*result.prompt_token_ids, output.index): result.prompt_token_ids + output.token_ids
        for result in expected
        for output in result.outputs
    }

    def mostly_right(seq, most, _):
        most = min(most, seq.max_length - len(seq.tokens) - 1, rng.randint(0, 40))
        future = futures[*seq.tokens[: seq.prompt_length], seq.index][len(seq.tokens) :]
        tokens = (future + [7] * most)[:most]
        return [Guess(t if rng.random() < 0.9 else rng.randrange(200), 5, 1.0) for t in tokens]

    monkeypatch.setattr(Completion, "guess", mostly_right)
    plan = plain._engine.plan
    tight = 2 * plan.cache.blocks_for(150, 150) * plan.cache.block_bytes
    for memory in (None, tight):
        llm = vk.LLM(tiny(kind), kv_cache_memory_bytes=memory, **options)
        total = watched(llm)
        for _ in range(2):  # the second time, from prefixes that drafts wrote
            results = llm.generate(prompts, params, use_tqdm=False)
            assert [r.outputs for r in results] == [r.outputs for r in expected]
            assert [r.prompt_logprobs for r in results] == [r.prompt_logprobs for r in expected]
        longer = [future[:100] for future in futures.values()]
        ours, theirs = (generate(one, longer, max_tokens=1, logprobs=3) for one in (llm, plain))
        assert [r.outputs for r in ours] == [r.outputs for r in theirs]
        assert 0 < total("accepted_tokens") < total("draft_tokens")
        assert_idle(llm)


def test_a_text_that_repeats_takes_fewer_steps_by_default(tiny):
    llm = vk.LLM(tiny("moe"))
    total = watched(llm)
    (result,) = generate(llm, [LOOP], max_tokens=100, allowed_token_ids=LOOP[:1])
    assert result.outputs[0].token_ids == LOOP[:1] * 100 and total("generated_tokens") == 100
    assert total("generation_seqs") < 40


def test_drafts_leave_the_prefix_cache_alone(tiny):
    cache = vk.LLM(tiny("delta_moe"), max_model_len=200)._engine.plan.cache
    memory = 2 * cache.blocks_for(200, 200) * cache.block_bytes
    llm = vk.LLM(tiny("delta_moe"), max_model_len=200, kv_cache_memory_bytes=memory)
    prompt, loop = random_ids(150, 5), random_ids(9) * 2
    generate(llm, [prompt], max_tokens=1)
    generate(llm, [loop], max_tokens=60, allowed_token_ids=loop[:1])
    assert generate(llm, [prompt], max_tokens=1)[0].num_cached_tokens == 128
    assert llm._engine.scheduler.cache._draft_blocks == 0


def test_what_a_grammar_forces_is_drafted(tiny):
    llm, text = vk.LLM(tiny("moe")), "Quick zephyrs blow, vexing daft Jim."
    total, params = watched(llm), vk.StructuredOutputsParams(choice=[text])
    (result,) = generate(llm, [[5]], max_tokens=99, structured_outputs=params)
    assert result.outputs[0].text == text and total("accepted_tokens") > total("generation_seqs")


@pytest.mark.parametrize(
    "options",
    [{"speculative_config": None}, {"backend": "reference"}, {"max_num_seqs": 1}],
    ids=str,
)
def test_nothing_is_drafted(tiny, options):
    llm = vk.LLM(tiny("moe"), **options)
    total = watched(llm)
    generate(llm, [LOOP], max_tokens=30, allowed_token_ids=LOOP[:1])
    assert total("draft_tokens") == 0


def test_vllms_dict_bounds_the_drafts_on_any_kernels(tiny):
    config = read_flag('{"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 4}')
    llm = vk.LLM(tiny("moe"), backend="reference", speculative_config=config)
    total = watched(llm)
    generate(llm, [LOOP], max_tokens=30, allowed_token_ids=LOOP[:1])
    assert 0 < total("draft_tokens") <= 2 * total("drafts")


@pytest.mark.parametrize(
    ("config", "error", "message"),
    [
        ("ngram", ValueError, "must be 'auto', None or a dict"),
        ({"method": "eagle"}, vk.UnsupportedError, "method='eagle' is not implemented"),
        ({"num_speculative_tokens": 0}, ValueError, "num_speculative_tokens"),
    ],
)
def test_another_config_is_refused(config, error, message):
    with pytest.raises(error, match=message):
        vk.LLM("no such model", speculative_config=config)


def test_a_guess_follows_the_longest_match_and_learns_to_doubt():
    tokens = [1, 2, 3, 4, 5, 6, 9, 3, 4, 7, 1, 2, 3, 4]
    guesser = Guesser(tokens)
    assert [guess.token for guess in guesser.guess(3, 2, ())] == [5, 6, 9]
    chances = []
    for unseen in range(100, 160, 2):
        tokens += [unseen, 3, 4]
        chances.append(guesser.guess(3, 2, ())[0].chance)
    assert chances == sorted(chances, reverse=True) and chances[-1] < 0.1
