"""Each rank holds its share, and the shares add up to the model. The ranks here are threads."""

import contextlib
import threading
from dataclasses import replace

import pytest
import torch
from quantized_checkpoints import kernels, packed_bytes
from ready_models import READY
from tiny_models import EXPERTS, TIERS, build, generate, random_ids

import verikern as vk
from verikern.bench.quality import logits
from verikern.engine.checkpoint import files as checkpoint
from verikern.engine.loading import model
from verikern.engine.parallel import join
from verikern.engine.parallel.place import Place
from verikern.engine.planning.options import Options

TOKENS = random_ids(48)
#: Where activations are rounded, a near tie may fall the other way and move every later position.
SHORT_PROMPTS = [TOKENS[start : start + 4] for start in range(0, len(TOKENS), 4)]
EXACT = {"backend": "reference", "dtype": "float32", "max_model_len": 64}


@pytest.fixture(autouse=True)
def _ranks_are_threads(monkeypatch, tmp_path_factory):
    class Threads:
        def __init__(self, name, options, place):
            self.meeting = str(tmp_path_factory.mktemp("meeting"))
            for rank in range(1, place.ranks):
                own = replace(place, rank=rank, local_rank=rank, meeting=self.meeting)
                other = model.Model(name, Options(**options.as_data()), own)
                threading.Thread(target=self.serve, args=[other], daemon=True).start()

        def serve(self, other):
            with contextlib.suppress(SystemExit):
                other.load()

        def why_ended(self, patience=0):
            return None

        def suspended(self):
            return None

        def stop(self, patience=0):
            pass

    monkeypatch.setattr(join, "Workers", Threads)


def error(folder, ranks, prompts=(TOKENS,), **options):
    """Of each position's logits, as a share of their length."""
    llms = (vk.LLM(folder, tensor_parallel_size=n, **EXACT | options) for n in (1, ranks))
    whole, split = (torch.cat([logits(llm._engine, ids) for ids in prompts]) for llm in llms)
    return (split - whole).norm(dim=1) / whole.norm(dim=1)


@pytest.mark.parametrize(
    ("name", "ranks"),
    [("biased", 2), ("ragged", 4), ("qwen", 2), ("granite", 4), ("gpt_oss", 2), ("gpt_oss", 4)],
)
def test_the_shares_add_up(plain, name, ranks, monkeypatch):
    monkeypatch.setattr(checkpoint, "_SLAB_ELEMENTS", 20_000)
    assert error(plain(name), ranks).max() < 1e-5  # fp32 sums in another order


@pytest.mark.parametrize(
    "kind",
    [
        "shared",
        "partial",
        "conv",
        "conv_moe",
        "sandwich",
        "grouped",
        "growing",
        "delta",
        "delta_moe",
        "mamba",
        "latent",
        "borrowing",
        "side_by_side",
        "ungated",
    ],
)
def test_the_shares_of_other_blocks_add_up(tiny, kind):
    assert error(tiny(kind), 2).max() < 1e-5


def test_every_rank_runs_layers_that_share_keys_for_the_same_tokens(tiny):
    llms = (vk.LLM(tiny("borrowing"), tensor_parallel_size=n, **EXACT) for n in (1, 2))
    answers = (generate(llm, [TOKENS, TOKENS[:3]], max_tokens=2, logprobs=0) for llm in llms)
    whole, split = ([one.outputs[0].cumulative_logprob for one in each] for each in answers)
    assert split == pytest.approx(whole, abs=1e-4)


def test_attention_with_a_norm_across_heads_stays_whole(tmp_path):
    build("olmoe", **EXPERTS).save_pretrained(tmp_path)
    assert error(tmp_path, 2).max() < 1e-5


def test_shares_that_are_not_equal(tmp_path):
    sizes = {"num_attention_heads": 10, "num_key_value_heads": 5, "head_dim": 16}
    sizes |= {"hidden_size": 100, "vocab_size": 301, "attention_bias": True, "mlp_bias": True}
    build("llama", **sizes).save_pretrained(tmp_path)
    assert error(tmp_path, 3).max() < 1e-5


@pytest.mark.parametrize("name", [name for name in READY if "act-order" not in name])
def test_a_ready_checkpoint_is_cut_as_it_is(ready, name, monkeypatch):
    monkeypatch.setattr(checkpoint, "_SLAB_ELEMENTS", 20_000)
    folder, _ = ready(name)
    # int8 rounds activations in blocks of 128, which these small shares cut in two.
    limit = 0.04 if "int8" in READY[name][2] else 1e-5
    assert error(folder, 2, SHORT_PROMPTS).median() < limit


@pytest.mark.parametrize("quantization", ["int4", "mxfp4"])
def test_a_conversion_that_is_cut_between_groups_rounds_as_the_whole_does(plain, quantization):
    assert error(plain("dense"), 2, SHORT_PROMPTS, quantization=quantization).median() < 1e-5


@pytest.mark.parametrize("kv_cache_dtype", ["fp8", "turboquant_k8v4"])
def test_quantized_caches_and_windows(tiny, kv_cache_dtype):
    assert error(tiny("hybrid"), 2, kv_cache_dtype=kv_cache_dtype).median() < 1e-4


def test_a_request_is_the_same_alone_and_in_a_batch(tiny):
    llm = vk.LLM(tiny("moe"), backend=TIERS[-1], tensor_parallel_size=4, max_num_batched_tokens=24)
    prompts = [random_ids(length, seed=length) for length in (5, 40, 17)]
    params = {"max_tokens": 4, "logprobs": 3, "prompt_logprobs": 1}
    together = generate(llm, prompts, **params)
    for prompt, batched in zip(prompts, together, strict=True):
        [alone] = generate(llm, [prompt], **params)
        assert (alone.outputs, alone.prompt_logprobs) == (batched.outputs, batched.prompt_logprobs)


def test_selection_and_memory_see_the_share(plain):
    whole, half = (
        model.Model(plain("mixtral"), Options(quantization="int4", tensor_parallel_size=n)).plan
        for n in (1, 2)
    )
    specs = [selection.spec for selection in half.selections]
    assert [spec.intermediate for spec in specs if spec.op == "experts"] == [64]
    shapes = {(spec.in_features, spec.out_features) for spec in specs if spec.op == "linear"}
    assert shapes == {(256, 128), (64, 256), (256, 5), (256, 150)}
    assert half.cache.block_bytes * 2 == whole.cache.block_bytes
    assert 0.5 < half.weight_bytes / whole.weight_bytes < 0.51


def test_a_rank_holds_only_its_share_of_the_packed_weights(plain):
    def held(ranks):
        decoder = vk.LLM(
            plain("mixtral"), backend=TIERS[-1], tensor_parallel_size=ranks
        )._engine.decoder
        return sum(packed_bytes(kernel) for name, kernel in kernels(decoder) if name != "0 head")

    assert 0.5 <= held(2) / held(1) < 0.53


def test_every_rank_gets_the_smallest_cache(tiny, monkeypatch):
    def free_memory(device, place):
        return 2**30 if place.rank == 0 else 2**25

    monkeypatch.setattr("verikern.engine.planning.plan.free_memory", free_memory)
    options = Options(tensor_parallel_size=2)
    least = model.Model(tiny("full"), options, Place(1, 2, 1, 2)).plan
    first = model.Model(tiny("full"), options)
    assert first.plan.num_blocks > least.num_blocks == first.load().plan.num_blocks


@pytest.mark.parametrize(
    ("settings", "ranks", "message"),
    [
        ({}, 3, "2 KV heads cannot be shared by 3 ranks"),
        ({}, 8, "2 attention heads of a KV head are too few for 4 ranks"),
        ({"intermediate_size": 1}, 2, "1 intermediate features of layer 0 are too few for 2"),
    ],
)
def test_a_model_that_cannot_be_split(tmp_path, settings, ranks, message):
    build("llama", **settings).config.save_pretrained(tmp_path)
    for rank in range(ranks):
        with pytest.raises(vk.UnsupportedError, match=f"tensor_parallel_size={ranks}: {message}"):
            model.Model(tmp_path, Options(tensor_parallel_size=ranks), Place(rank, ranks))


def test_a_stored_group_is_never_cut(ready):
    with pytest.raises(vk.UnsupportedError, match="which stay together in groups of 2"):
        vk.LLM(ready("ct-w4a16-zp")[0], tensor_parallel_size=4)
