"""The families with blocks of their own run natively in every format, and under shadow mode."""

import pytest
import torch
from tiny_models import copy, generate, random_ids

import verikern as vk
from verikern.bench.quality import logits
from verikern.engine.metrics.cost import CostModel
from verikern.reference.formats.kv_formats import KV_FORMATS
from verikern.reference.formats.latent_layout import LATENT_FORMATS

KINDS = ["delta_moe", "mamba", "sandwich", "borrowing", "side_by_side", "ungated", "latent"]
TOKENS = random_ids(90)


def distance(one, other):
    """The median over positions, as rounding sends a few tokens to other experts."""
    return ((one - other).norm(dim=1) / other.norm(dim=1)).median()


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_every_weight_format_is_native_and_near(tiny, kind):
    exact = logits(vk.LLM(tiny(kind))._engine, TOKENS)

    def moved(quantization, **options):
        engine = vk.LLM(tiny(kind), quantization=quantization, **options)._engine
        return distance(logits(engine, TOKENS), exact)

    # How far a format moves the logits depends on the model, so the reference is the measure.
    for quantization in ("int8", "fp8", "int4", "mxfp4"):
        assert 0 < moved(quantization) < 1.5 * moved(quantization, backend="reference")
    assert moved("int8") < 0.35  # unrelated logits would be 1.4 away
    assert not vk.notices()  # the reference would have left one


@pytest.mark.parametrize("kind", KINDS)
def test_every_kv_format_is_near_and_skipped_layers_are_exact(tiny, kind):
    plain = vk.LLM(tiny(kind))._engine
    exact, every = logits(plain, TOKENS), range(plain.plan.description.layers)
    for name in list(LATENT_FORMATS if kind == "latent" else KV_FORMATS)[1:]:
        some, none = (
            logits(
                vk.LLM(tiny(kind), kv_cache_dtype=name, kv_cache_dtype_skip_layers=skip)._engine,
                TOKENS,
            )
            for skip in ([], every)
        )
        assert 0 < distance(some, exact) < (0.25 if name == "fp8" else 1), name
        assert torch.equal(none, exact)


@pytest.mark.parametrize(
    ("kind", "ops"),
    [
        ("latent", {"latent_write", "latent_attention", "head_linear"}),
        ("borrowing", {"add", "gate", "softcap"}),
        ("side_by_side", {"add", "reweight"}),
        ("ungated", {"ungated_experts", "selective_scan"}),
    ],
)
def test_shadow_mode_checks_their_ops(tiny, kind, ops):
    options = {"quantization": "int8", "kv_cache_dtype": "fp8", "max_model_len": 128}
    llm = vk.LLM(tiny(kind), debug="shadow", **options)
    generate(llm, [random_ids(50), random_ids(3)], max_tokens=3)
    found = llm.shadow_report()
    assert found.fault is None
    assert ops <= {site.op for site in found.worst}


def test_only_the_latent_is_cached(tiny):
    cache = vk.LLM(tiny("latent"), kv_cache_dtype="fp8")._engine.plan.cache
    assert [state.page_bytes for state in cache.states] == [cache.block_size * (40 + 12)] * 2
    with pytest.raises(
        vk.UnsupportedError, match=r"'turboquant_k8v4'.*latent attention.*auto, fp8"
    ):
        vk.LLM(tiny("latent"), kv_cache_dtype="turboquant_k8v4")


def test_layers_that_share_keys_have_no_cache_but_count_their_reads(tiny):
    plan = vk.LLM(tiny("borrowing"))._engine.plan
    full, sliding, lender = plan.cache.states
    longer, shorter = (CostModel(plan).forward([(1, length)]) for length in (101, 100))
    assert longer.read_bytes - shorter.read_bytes == 3 * lender.page_bytes / plan.cache.block_size
    token_bytes = (full.page_bytes + sliding.page_bytes + lender.page_bytes) / plan.cache.block_size
    assert longer.written_bytes == token_bytes


@pytest.mark.parametrize("kv_cache_dtype", ["auto", "fp8"])
def test_layers_that_share_keys_run_only_for_the_logits_that_are_wanted(tiny, kv_cache_dtype):
    options = {"max_num_batched_tokens": 64, "enable_prefix_caching": False}
    llm = vk.LLM(tiny("borrowing"), kv_cache_dtype=kv_cache_dtype, **options)
    steps, prompts = [], [random_ids(length, seed=length) for length in (1, 20, 2, 90)]
    llm._engine.observers.append(steps.append)
    spared = generate(llm, prompts, max_tokens=2, logprobs=3)
    rows, count = llm._engine.runner.inputs.host.query_lens, len(steps)
    whole = generate(llm, prompts, max_tokens=2, logprobs=3, prompt_logprobs=0)
    assert [one.outputs[0].logprobs for one in spared] == [one.outputs[0].logprobs for one in whole]
    assert steps[0].cost.flops < 0.7 * steps[count].cost.flops
    generate(llm, [prompts[1]], max_tokens=1)
    assert rows[0] == 1  # as the last layers saw the step


def test_skipping_a_layer_that_shares_keys_skips_their_owner(tiny):
    options = {"kv_cache_dtype": "fp8", "kv_cache_dtype_skip_layers": [3]}
    states = vk.LLM(tiny("borrowing"), **options)._engine.plan.cache.states
    assert [state.name for state in states] == ["fp8", "auto", "fp8"]


@pytest.mark.parametrize(
    ("kind", "setting", "error", "words"),
    [
        ("latent", {"num_key_value_heads": 2}, ValueError, "must equal num_attention_heads"),
        ("latent", {"scoring_func": "softmax"}, vk.UnsupportedError, "scoring_func 'softmax'"),
        ("latent", {"mlp_layer_types": ["dense"]}, ValueError, "mlp_layer_types"),
        ("borrowing", {"num_kv_shared_layers": 4}, ValueError, "num_kv_shared_layers|layer types"),
        ("borrowing", {"use_bidirectional_attention": "all"}, vk.UnsupportedError, "'all'"),
        ("borrowing", {"vocab_size_per_layer_input": 9}, vk.UnsupportedError, "below vocab_size"),
        ("delta", {"output_gate_type": "sigmoid"}, vk.UnsupportedError, "output_gate_type"),
        ("mamba", {"normalization_function": "layernorm"}, vk.UnsupportedError, "'layernorm'"),
        ("ungated", {"mlp_hidden_act": "gelu"}, vk.UnsupportedError, "mlp_hidden_act 'gelu'"),
    ],
)
def test_what_they_cannot_run_is_refused(tiny, tmp_path, kind, setting, error, words):
    with pytest.raises(error, match=words):
        vk.LLM(copy(tiny(kind), tmp_path, **setting))
