"""Each family and config feature gives transformers' logits on a tiny saved checkpoint."""

import copy
import json
import math
import random
import re
from inspect import signature

import pytest
import torch
from tiny_models import (
    DELTA,
    EXPERTS,
    FULL,
    GEMMA_4,
    GPT_OSS,
    KINDS,
    LATENT,
    MAMBA,
    MOE,
    NEMOTRON,
    SHARED,
    SLIDING,
    TIERS,
    VOCAB,
    WINDOWED,
    build,
    edit_tensors,
    random_ids,
)
from transformers.models.granitemoehybrid.modeling_granitemoehybrid import (
    GraniteMoeHybridRMSNormGated,
)

import verikern as vk
from verikern.bench.quality import logits
from verikern.engine.checkpoint import files as checkpoint

TOKENS = random_ids(150)
# fp32 rounds by 6e-8, sums have about 100 terms, and logits are near 1. A wrong term shows at 1e-2.
FP32_ERROR = 1e-4
QWEN_MOE = {"moe_intermediate_size": 40, **MOE}
MULTIPLIERS = {
    "attention_multiplier": 0.15,
    "embedding_multiplier": 6.0,
    "residual_multiplier": 0.4,
    "logits_scaling": 0.5,
}
GRANITE = MULTIPLIERS | MOE
# The oldest transformers that we allow takes Mamba's gated norm over all groups at once.
MAMBA_GROUPS = 2 if "group_size" in signature(GraniteMoeHybridRMSNormGated).parameters else 1
TRAINED = {"original_max_position_embeddings": 128}
YARN = {"rope_type": "yarn", "factor": 4.0, "mscale": 1.0, "mscale_all_dim": 0.7, **TRAINED}
MODELS = {
    "llama": ("llama", {"rms_norm_eps": 1e-3}),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama-tied-mha": ("llama", {"tie_word_embeddings": True, "num_key_value_heads": 4}),
    "llama-wide-heads": ("llama", {"head_dim": 80, "num_key_value_heads": 1}),
    "mistral": ("mistral", {"sliding_window": None}),
    "mistral-sliding": ("mistral", {"sliding_window": 40}),
    "qwen2-window-off": ("qwen2", {"sliding_window": 40, "tie_word_embeddings": True}),
    "qwen2-sliding": ("qwen2", {"max_window_layers": 1, **WINDOWED}),
    "qwen3": ("qwen3", {}),
    "qwen3-hybrid": ("qwen3", {"layer_types": [SLIDING, FULL], "attention_bias": True, **WINDOWED}),
    "qwen3_moe-mixed": (
        "qwen3_moe",
        {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3], **QWEN_MOE},
    ),
    "qwen3_moe-sliding": ("qwen3_moe", {"norm_topk_prob": True, **QWEN_MOE, **WINDOWED}),
    "mixtral": ("mixtral", MOE),
    "mixtral-sliding": ("mixtral", {"sliding_window": 40, **MOE}),
    "granitemoe-tied": ("granitemoe", {"tie_word_embeddings": True, **GRANITE}),
    "granitemoe-biases": ("granitemoe", {"attention_bias": True, **GRANITE}),
    "gpt_oss": ("gpt_oss", GPT_OSS),
    "granite": ("granite", {"attention_bias": True, "mlp_bias": True, **MULTIPLIERS}),
    "smollm3": ("smollm3", {"num_hidden_layers": 4, "no_rope_layer_interval": 2, **WINDOWED}),
    "olmoe": ("olmoe", EXPERTS),
    "olmoe-clipped": ("olmoe", {"clip_qkv": 1.5, "attention_bias": True, **EXPERTS}),
    "qwen2_moe": KINDS["shared"],
    "qwen2_moe-sliding": ("qwen2_moe", KINDS["shared"][1] | {"norm_topk_prob": True} | WINDOWED),
    "phi3": ("phi3", {"sliding_window": 40}),
    "phi3-partial-longrope": KINDS["partial"],
    "gemma3": KINDS["sandwich"],
    "glm4_moe": KINDS["grouped"],
    "gemma3-softcap": ("gemma3_text", KINDS["sandwich"][1] | {"final_logit_softcapping": 1.5}),
    "gemma4-dense": ("gemma4_text", GEMMA_4 | {"attention_bias": True}),
    "gemma4-e2b": KINDS["borrowing"],
    "gemma4-moe": KINDS["side_by_side"],
    "glm4_moe_lite": KINDS["latent"],
    "deepseek_v3": ("deepseek_v3", LATENT | {"first_k_dense_replace": 1, "rope_parameters": YARN}),
    "deepseek_v3-plain-queries": (
        "deepseek_v3",
        LATENT | {"q_lora_rank": None, "rope_interleave": False, "rms_norm_eps": 1e-2},
    ),
    "nemotron_h": ("nemotron_h", NEMOTRON | {"time_step_limit": (0.3, 1.2)}),
    "nemotron_h-latent": KINDS["ungated"],
    "ministral3": KINDS["growing"],
    "qwen3_5": KINDS["delta"],
    "qwen3_5_moe": ("qwen3_5_moe_text", DELTA | SHARED | {"attention_bias": True}),
    "qwen3_next": KINDS["delta_moe"],
    "granitemoehybrid": KINDS["mamba"],
    "granitemoehybrid-dense-rope": (
        "granitemoehybrid",
        {"num_local_experts": 0, "num_experts_per_tok": 0, "position_embedding_type": "rope"}
        | {"mamba_n_groups": MAMBA_GROUPS, "mamba_proj_bias": True, "mamba_conv_bias": False}
        | {"time_step_limit": (0.3, 1.2), "attention_bias": True, **MAMBA, **MULTIPLIERS},
    ),
    "lfm2": KINDS["conv"],
    "lfm2-as-published": (
        "lfm2",
        {"full_attn_idxs": [1], "block_auto_adjust_ff_dim": False, "conv_L_cache": 2},
    ),
    "lfm2_moe": KINDS["conv_moe"],
    "lfm2_moe-unbiased": (
        "lfm2_moe",
        KINDS["conv_moe"][1]
        | {"use_expert_bias": False, "norm_topk_prob": False, "routed_scaling_factor": 1.5},
    ),
}
SCALINGS = [
    {"rope_type": "default"},
    {"rope_type": "linear", "factor": 4.0},
    {"rope_type": "dynamic", "factor": 4.0},
    {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        **TRAINED,
    },
    {"rope_type": "yarn", "factor": 4.0, **TRAINED},
    {"rope_type": "yarn", "factor": 4.0, "attention_factor": 0.8, "truncate": False, **TRAINED},
    {
        "rope_type": "yarn",
        "factor": 4.0,
        "mscale": 2.0,
        "mscale_all_dim": 0.5,
        "beta_fast": 8.0,
        **TRAINED,
    },
]


@torch.no_grad()
def theirs(model, tokens=TOKENS):
    return model(torch.tensor([tokens])).logits[0].float()


@torch.no_grad()
def clearly_routed_tokens(model):
    """Tokens that rounding cannot send to other experts, which would swamp every other error."""
    tokens, rng, scores = list(TOKENS), random.Random(0), []

    def note(router, given):
        x = given[0].flatten(0, -2)
        logits = torch.nn.functional.linear(x, router.weight, getattr(router, "bias", None))
        bias = given[1] if len(given) > 1 else getattr(router, "e_score_correction_bias", None)
        if bias is not None:  # a sigmoid's slope is at most a quarter
            logits = 4 * (logits.sigmoid() + bias)
        if getattr(router, "num_group", 1) > 1:
            groups = logits.unflatten(1, (router.num_group, -1))
            sums = groups.topk(2).values.sum(-1)
            last, next_best = sums.topk(router.topk_group + 1).values[:, -2:].unbind(-1)
            kept = groups.where((sums >= last[:, None])[..., None], -torch.inf).flatten(1)
            logits = kept.where((last - next_best >= 0.1)[:, None], 0)
        scores.append(logits)

    model = copy.deepcopy(model)
    for name, module in model.named_modules():
        if name.endswith((".gate", ".router", ".router.layer", ".router.proj")) and hasattr(
            module, "weight"
        ):
            module.register_forward_pre_hook(note)
    config = model.config
    top_k = getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", None)
    while top_k:
        scores.clear()
        model(torch.tensor([tokens]))
        if not scores:
            break
        last, next_best = torch.stack(scores).topk(top_k + 1).values[..., -2:].unbind(-1)
        margin = 0.1 * min(1, torch.stack(scores).std())  # rounding is relative
        if not (close := (last - next_best < margin).any(0).nonzero().flatten().tolist()):
            break
        for position in close:
            tokens[position] = rng.randrange(VOCAB)
    return tokens


def ours(folder, dtype="float32", backend="reference", tokens=TOKENS):
    engine = vk.LLM(folder, dtype=dtype, backend=backend, max_num_batched_tokens=64)._engine
    ran = {s.require().backend for s in engine.plan.selections}
    assert ran == {backend}
    return logits(engine, tokens)


def assert_matches(folder, model):
    torch.testing.assert_close(ours(folder), theirs(model), atol=FP32_ERROR, rtol=0)
    assert not vk.notices()


@pytest.fixture(scope="module")
def saved(request, tmp_path_factory):
    model_type, settings = MODELS[request.param]
    model, folder = build(model_type, **settings), tmp_path_factory.mktemp(request.param)
    model.save_pretrained(folder)
    return folder, model


@pytest.mark.parametrize("saved", MODELS, indirect=True)
def test_fp32_on_the_reference(saved):
    assert_matches(*saved)


@pytest.mark.parametrize(
    "saved",
    [pytest.param(name, marks=[pytest.mark.slow] * ("-" in name)) for name in MODELS],
    indirect=True,
)
def test_each_tier_is_as_near_to_fp32_as_transformers_own_half_precision(saved):
    folder, model = saved
    tokens = clearly_routed_tokens(model)
    exact = theirs(model, tokens)
    for dtype in (torch.bfloat16, torch.float16):
        allowed = (theirs(copy.deepcopy(model).to(dtype), tokens) - exact).norm()
        for tier in TIERS:
            assert (ours(folder, dtype, tier, tokens) - exact).norm() <= allowed, (tier, dtype)


@pytest.mark.parametrize(("length", "long"), [(128, False), (129, True), (None, True)])
def test_longrope_takes_its_factors_from_max_model_len_alone(tmp_path, length, long):
    model_type, settings = KINDS["partial"]
    (model := build(model_type, **settings)).save_pretrained(tmp_path)
    # transformers chooses by the length of a pass.
    expected = theirs(model, TOKENS if long else TOKENS[:100])[:100]
    cut = None if length else 4 * vk.LLM(tmp_path)._engine.plan.cache.block_bytes  # 128 tokens
    options = {"backend": "reference", "max_model_len": length, "kv_cache_memory_bytes": cut}
    engine = vk.LLM(tmp_path, **options)._engine
    torch.testing.assert_close(logits(engine, TOKENS[:100]), expected, atol=FP32_ERROR, rtol=0)


@pytest.mark.parametrize(
    "name", ["qwen3_moe-mixed", "mixtral", "granitemoe-tied", "nemotron_h-latent"]
)
def test_shards_in_either_spelling_read_in_small_slabs(name, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "_SLAB_ELEMENTS", 1000)
    model_type, settings = MODELS[name]
    model, names = build(model_type, **settings), []
    for original in (True, False):
        folder = tmp_path / str(original)
        model.save_pretrained(folder, max_shard_size="200KB", save_original_format=original)
        files = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
        assert len(set(files.values())) > 2
        names.append(set(files))
        assert_matches(folder, model)
    assert names[0] != names[1]


def test_glm_lite_with_a_count_of_dense_layers_as_it_was_published(tmp_path):
    kinds = {"num_hidden_layers": 3, "mlp_layer_types": ["dense", "dense", "sparse"]}
    (model := build("glm4_moe_lite", **LATENT, **kinds)).save_pretrained(tmp_path)
    path = tmp_path / "config.json"
    published = {"mlp_layer_types": None, "first_k_dense_replace": 2}
    path.write_text(json.dumps(json.loads(path.read_text()) | published))
    assert_matches(tmp_path, model)


def test_granite_4_with_the_layer_types_that_it_was_published_with(tmp_path):
    model_type, settings = KINDS["mamba"]
    (model := build(model_type, **settings)).save_pretrained(tmp_path)
    path = tmp_path / "config.json"
    published = {"layer_types": ["mamba", "attention", "mamba"]}
    path.write_text(json.dumps(json.loads(path.read_text()) | published))
    assert_matches(tmp_path, model)


@pytest.mark.parametrize(
    ("setting", "error", "words"),
    [
        ({"mamba_n_groups": 3}, ValueError, "8 heads are not a multiple of 3 groups"),
        ({"time_step_limit": [2.0, 1.0]}, ValueError, "between 2.0 and 1.0"),
        ({"time_step_limit": [2.0]}, ValueError, "time_step_limit"),
        ({"position_embedding_type": "alibi"}, vk.UnsupportedError, "'alibi' is not implemented"),
    ],
)
def test_granite_4_refuses_what_it_cannot_run(tiny, tmp_path, setting, error, words):
    config = json.loads((tiny("mamba") / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | setting))
    with pytest.raises(error, match=words):
        vk.LLM(tmp_path)


@pytest.mark.parametrize("scaling", SCALINGS, ids=lambda scaling: scaling["rope_type"])
def test_rope_scalings_in_the_new_and_old_spellings(scaling, tmp_path):
    model = build("llama", rope_parameters={"rope_theta": 700.0, **scaling})
    model.save_pretrained(tmp_path)
    path = tmp_path / "config.json"
    config = json.loads(path.read_text())
    assert "rope_theta" not in config
    assert_matches(tmp_path, model)
    new = ours(tmp_path)
    del config["rope_parameters"]
    for key in ("rope_type", "type"):
        old = {key if name == "rope_type" else name: value for name, value in scaling.items()}
        path.write_text(json.dumps(config | {"rope_theta": 700, "rope_scaling": old}))
        assert torch.equal(ours(tmp_path), new)


def test_linear_scaling_extends_the_positions(tmp_path):
    scaling = {"rope_type": "linear", "factor": 4.0, "rope_theta": 700.0}
    model, tokens = build("llama", max_position_embeddings=64, rope_parameters=scaling), TOKENS * 2
    model.save_pretrained(tmp_path)
    actual = logits(vk.LLM(tmp_path, backend="reference", max_model_len=256)._engine, tokens[:255])
    torch.testing.assert_close(actual, theirs(model, tokens[:255]), atol=FP32_ERROR, rtol=0)
    with pytest.raises(ValueError, match="the model has 256 positions"):
        vk.LLM(tmp_path, max_model_len=257)


@pytest.mark.parametrize(
    ("meant", "added"),
    [({}, {}), ({"attention_factor": 1.0}, {"attn_factor": 1 / (1 + 0.1 * math.log(4))})],
    ids=["keeps-theta", "attn_factor"],
)
def test_rope_scaling_added_to_a_saved_config(tmp_path, meant, added):
    yarn, plain = {"rope_type": "yarn", "factor": 4.0, **TRAINED}, {"rope_theta": 700.0}
    model = build("llama", rope_parameters=plain | yarn | meant)
    model.save_pretrained(tmp_path)
    path = tmp_path / "config.json"
    written = {"rope_parameters": plain | {"rope_type": "default"}, "rope_scaling": yarn | added}
    path.write_text(json.dumps(json.loads(path.read_text()) | written))
    assert_matches(tmp_path, model)


@pytest.mark.parametrize(
    ("name", "block", "router"),
    [
        ("mixtral", "block_sparse_moe", "gate"),
        ("mixtral", "mlp", "gate"),
        ("granitemoe-tied", "block_sparse_moe", "router.layer"),
        ("granitemoe-tied", "block_sparse_moe", "router"),
    ],
)
def test_experts_as_quantizers_name_them(tmp_path, name, block, router):
    def rename(tensors):
        for key in list(tensors):
            if not (found := re.fullmatch(r"(.*)\.(?:mlp|block_sparse_moe)\.(.*)", key)):
                continue
            tensor, prefix = tensors.pop(key), f"{found[1]}.{block}"
            if tensor.ndim == 2:
                tensors[f"{prefix}.{router}.weight"] = tensor
                continue
            parts = ("gate", "up") if "gate_up" in key else ("down",)
            for i, expert in enumerate(tensor):
                for part, rows in zip(parts, expert.chunk(len(parts)), strict=True):
                    tensors[f"{prefix}.experts.{i}.{part}_proj.weight"] = rows.clone()

    model_type, settings = MODELS[name]
    model = build(model_type, **settings)
    model.save_pretrained(tmp_path, save_original_format=False)
    assert_matches(edit_tensors(tmp_path, rename), model)


def test_positions_beyond_the_first_rows_of_the_rope_table(tmp_path):
    model, tokens = build("llama", max_position_embeddings=2048), random_ids(1100)
    model.save_pretrained(tmp_path)
    actual = logits(vk.LLM(tmp_path, backend="reference")._engine, tokens, first=1000)
    torch.testing.assert_close(actual, theirs(model, tokens)[1000:], atol=FP32_ERROR, rtol=0)


@pytest.mark.parametrize("keep_embedding", [True, False])
def test_a_tied_table_stored_as_the_head(keep_embedding, tmp_path):
    def move(tensors):
        take = tensors.get if keep_embedding else tensors.pop
        tensors["lm_head.weight"] = take("model.embed_tokens.weight").clone()

    model = build("llama", tie_word_embeddings=True)
    model.save_pretrained(tmp_path)
    assert_matches(edit_tensors(tmp_path, move), model)


def test_a_head_that_differs_is_used_though_the_config_ties_it(tmp_path):
    model = build("llama")
    model.save_pretrained(tmp_path)
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"tie_word_embeddings": True}))
    torch.testing.assert_close(ours(tmp_path), theirs(model), atol=FP32_ERROR, rtol=0)
    assert "lm_head.weight differs" in vk.notices()[0]
