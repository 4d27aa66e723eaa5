"""Recurrent states share the pool, and prefixes are reused from their snapshots."""

import random
from collections import Counter
from dataclasses import replace

import pytest
import torch
from tiny_models import TIERS, assert_idle, generate, random_ids

import verikern as vk
from verikern.bench.quality import logits
from verikern.engine.cache.layout import lay_out
from verikern.engine.cache.retention import BLOCK_SIZE, NO_BLOCK, Pages, Snapshots
from verikern.engine.cache.sequences import Cache, Sequence
from verikern.engine.cache.states import KvState, RecurrentState
from verikern.engine.planning import report
from verikern.engine.runtime.scheduler import Scheduler
from verikern.reference.formats.kv_formats import KV_FORMATS
from verikern.reference.formats.kv_layout import KvLayout

PARAMS = {"temperature": 0.8, "seed": 7, "max_tokens": 45, "ignore_eos": True, "logprobs": 3}


@pytest.mark.parametrize("prefix_caching", [True, False])
@pytest.mark.parametrize("others", [[], [Pages()], [Pages(5), Snapshots()]], ids=len)
def test_every_step_starts_from_the_state_of_its_own_tokens(others, prefix_caching):
    """A state here is the tokens that it has seen."""
    hits = 0
    for seed in range(40):
        rng, groups, longest = random.Random(seed), [Snapshots(), *others], 36
        size, chunk = rng.choice([1, 2, 4]), rng.choice([1, 3, 9, 64])
        least = sum(group.peak(longest, chunk, size) for group in groups)
        cache = Cache(least + rng.choice([0, 1, 8 * least]), size, groups, prefix_caching)
        scheduler, lengths, states = Scheduler(cache, chunk, rng.choice([1, 8])), {}, {NO_BLOCK: []}
        stems = [rng.choices(range(2), k=longest) for _ in range(2)]
        for step in range(3000):
            if step < 60 and rng.random() < 0.2:
                seq = Sequence(rng.choice(stems)[: rng.randrange(1, longest)])
                lengths[seq] = rng.randint(len(seq.tokens) + 1, longest)
                scheduler.add([seq], rng.randrange(2))
            waiting, batch = set(scheduler.waiting), scheduler.schedule()
            for seq, count in batch.items():
                hits += seq in waiting and seq.computed > 0
                tokens = range(seq.computed, seq.computed + count)
                (load,), saves = groups[0].addresses(seq.tables[0], tokens, size, [])
                assert states[load] == seq.tokens[: seq.computed], seed
                for at, block in zip(tokens, saves, strict=True):
                    if block != NO_BLOCK:
                        assert cache.pool.holders[block] == 1, seed
                        states[block] = seq.tokens[: at + 1]
            for seq, count in batch.items():
                cache.commit(seq, count)
                if seq.computed == len(seq.tokens):
                    seq.tokens.append(rng.randrange(2))
                    if len(seq.tokens) == lengths[seq]:
                        scheduler.remove(seq)
            assert (
                Counter(b for s in scheduler.running for b in cache.held(s)) == cache.pool.holders
            )
            if step >= 60 and not (scheduler.running or scheduler.waiting):
                break
        assert not (scheduler.running or scheduler.waiting), seed
    assert bool(hits) == prefix_caching


@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize("length", [96, 97, 127, 200])
@pytest.mark.parametrize("answer_kept", [True, False])
def test_a_second_turn_computes_at_most_two_blocks_of_the_first(tiny, tier, length, answer_kept):
    warm, cold = (vk.LLM(tiny("conv"), backend=tier) for _ in range(2))
    prompt = random_ids(length)
    answer = generate(warm, [prompt], **PARAMS)[0].outputs[0].token_ids
    # A template may rewrite the end of the prompt, and the answer.
    history = prompt + answer if answer_kept else prompt[:-5]
    again, anew = (generate(llm, [history + random_ids(9, 1)], **PARAMS)[0] for llm in (warm, cold))
    assert len(history) - again.num_cached_tokens <= 2 * BLOCK_SIZE
    assert again.outputs == anew.outputs and not anew.num_cached_tokens
    assert_idle(warm)


def test_a_shared_start_is_reused_once_two_prompts_have_shown_it(tiny):
    llm = vk.LLM(tiny("conv"))
    prompts = [random_ids(70) + random_ids(150, seed) for seed in (1, 2, 3)]
    assert [generate(llm, [one])[0].num_cached_tokens for one in prompts] == [0, 0, 64]


def test_states_are_within_the_budget_and_never_quantized(tiny):
    options = {"kv_cache_dtype": "fp8", "kv_cache_memory_bytes": 1 << 20}
    clean, dirty = (vk.LLM(tiny("conv"), **options)._engine for _ in range(2))
    formats = report.as_data(clean.plan)["kv_cache"]["formats"]
    assert formats == ["recurrent", "recurrent", "fp8", "recurrent", "fp8"]
    pool = dirty.runner.pool.fill_(0xFF)
    assert pool.nbytes <= 1 << 20
    for state in filter(None, dirty.runner.states):
        assert state.memory.untyped_storage().data_ptr() == pool.untyped_storage().data_ptr()
    assert torch.equal(logits(dirty, random_ids(70)), logits(clean, random_ids(70)))


@pytest.mark.parametrize(
    ("kind", "op", "layers"),
    [("conv_moe", "short_conv", {0, 1, 3}), ("mamba", "selective_scan", {0, 2})],
)
def test_shadow_mode_checks_the_recurrent_ops(tiny, kind, op, layers):
    llm = vk.LLM(tiny(kind), debug="shadow", max_model_len=128)
    generate(llm, [random_ids(70), random_ids(3)], max_tokens=3)
    found = llm.shadow_report()
    assert found.fault is None
    assert {site.layer for site in found.worst if site.op == op} == layers


def test_a_long_answer_does_not_evict_its_prompts_snapshots(tiny):
    llm, prompt = vk.LLM(tiny("conv"), max_num_seqs=1), random_ids(130)
    generate(llm, [prompt], max_tokens=380, ignore_eos=True)
    assert generate(llm, [prompt + random_ids(50, 1)])[0].num_cached_tokens == 128


@pytest.mark.parametrize("name", ["auto", "fp8"])
def test_beside_large_states_a_block_has_more_tokens(name):
    state = RecurrentState((48, 64, 128))
    attention = KvState(
        KvLayout(BLOCK_SIZE, 4, 128, torch.bfloat16, KV_FORMATS[name]), None, 12, ""
    )
    layout = lay_out([state] * 36 + [attention] * 4)
    small = replace(layout, block_size=BLOCK_SIZE)
    assert layout.block_size > BLOCK_SIZE and layout.block_bytes <= 2 * state.page_bytes
    assert layout.blocks_for(8192, 8192) <= 0.75 * small.blocks_for(8192, 8192)
    assert lay_out([attention] * 4).block_size == BLOCK_SIZE
