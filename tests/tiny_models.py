"""Tiny checkpoints and tokenizers, saved by transformers as real ones are."""

import json
import random
import shutil
from copy import deepcopy

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import verikern as vk
from verikern.ops.catalog import describe, why_backend_unavailable

VOCAB, BOS, EOS = 300, 1, 2
TIERS = [
    "portable",
    *(t for t in ("avx2", "avx512", "neon") if not why_backend_unavailable(t, describe())),
]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
FULL, SLIDING = "full_attention", "sliding_attention"
MOE = {"num_local_experts": 5, "num_experts_per_tok": 2}
WINDOWED = {"use_sliding_window": True, "sliding_window": 40}
#: The limit is low enough for clamping to matter.
GPT_OSS = {
    "intermediate_size": 64,
    "head_dim": 32,
    "sliding_window": 40,
    "swiglu_limit": 1.5,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 150000.0,
        "factor": 4.0,
        "truncate": False,
        "original_max_position_embeddings": 128,
    },
    **MOE,
}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2}
MIXERS = {"num_hidden_layers": 5, "layer_types": ["conv", "conv", FULL, "conv", FULL]}
SHARED = {"moe_intermediate_size": 40, "shared_expert_intermediate_size": 88, **EXPERTS}
DELTA = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", FULL, "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 24,
    "linear_value_head_dim": 20,
}
MAMBA = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", FULL, "linear_attention"],
    "mamba_n_heads": 8,
    "mamba_d_state": 20,
    "mamba_chunk_size": 32,
    "shared_intermediate_size": 88,
    "attention_multiplier": 0.15,
    "residual_multiplier": 0.4,
}
GROWING = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 16.0,
    "original_max_position_embeddings": 32,
    "llama_4_scaling_beta": 0.4,
}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 10000.0,
    "partial_rotary_factor": 0.75,
    "short_factor": [1 + pair / 8 for pair in range(9)],
    "long_factor": [2.0 + pair for pair in range(9)],
}
ROUTED = {
    "n_routed_experts": 6,
    "num_experts_per_tok": 2,
    "n_group": 3,
    "topk_group": 2,
    "moe_intermediate_size": 40,
    "routed_scaling_factor": 1.5,
}
LATENT = ROUTED | {
    "num_key_value_heads": 4,
    "kv_lora_rank": 40,
    "q_lora_rank": 56,
    "qk_nope_head_dim": 20,
    "qk_rope_head_dim": 12,
    "v_head_dim": 28,
}
GEMMA_4 = {
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 40,
    "final_logit_softcapping": 2.0,
    "hidden_size_per_layer_input": 0,
    "layer_types": [SLIDING, FULL],
}
NEMOTRON = ROUTED | {
    "num_hidden_layers": 5,
    "hybrid_override_pattern": "M-*EM",
    "head_dim": 32,
    "mamba_num_heads": 8,
    "mamba_head_dim": 12,
    "n_groups": 2,
    "ssm_state_size": 20,
    "chunk_size": 32,
    "moe_shared_expert_intermediate_size": 88,
}
#: One model of each kind that the engine treats differently.
KINDS = {
    "dense": ("llama", {}),
    "moe": ("mixtral", MOE),
    "gpt_oss": ("gpt_oss", GPT_OSS),
    "shared": ("qwen2_moe", SHARED | {"num_hidden_layers": 3, "mlp_only_layers": [1]}),
    "partial": ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 128}),
    "conv": ("lfm2", {"block_multiple_of": 20, "conv_bias": True, **MIXERS}),
    "conv_moe": (
        "lfm2_moe",
        {
            "moe_intermediate_size": 40,
            "num_dense_layers": 1,
            "conv_L_cache": 4,
            **MIXERS,
            **EXPERTS,
        },
    ),
    "sandwich": (
        "gemma3_text",
        {"num_hidden_layers": 3, "head_dim": 32, "query_pre_attn_scalar": 20, "sliding_window": 40}
        | {"layer_types": [SLIDING, FULL, SLIDING]},
    ),
    "grouped": (
        "glm4_moe",
        ROUTED
        | {"n_shared_experts": 2, "use_qk_norm": True, "attention_bias": True, "head_dim": 32},
    ),
    "latent": ("glm4_moe_lite", LATENT | {"attention_bias": True}),
    "borrowing": (
        "gemma4_text",
        GEMMA_4
        | {"num_hidden_layers": 5, "layer_types": [FULL, SLIDING, FULL, SLIDING, FULL]}
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
        | {"hidden_size_per_layer_input": 12, "vocab_size_per_layer_input": VOCAB},
    ),
    "side_by_side": (
        "gemma4_text",
        GEMMA_4
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "enable_moe_block": True}
        | {"num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 40},
    ),
    "ungated": (
        "nemotron_h",
        NEMOTRON | {"moe_latent_size": 48, "mlp_bias": True, "use_bias": True},
    ),
    "growing": ("ministral3", {"head_dim": 32, "rope_parameters": GROWING}),
    "delta": ("qwen3_5_text", DELTA),
    "delta_moe": ("qwen3_next", DELTA | SHARED | {"mlp_only_layers": [1]}),
    "mamba": ("granitemoehybrid", MAMBA | MOE | {"position_embedding_type": "nope"}),
    "full": ("qwen3", {"num_hidden_layers": 6}),
    "sliding": ("mistral", {"num_hidden_layers": 6, "sliding_window": 40}),
    "hybrid": (
        "qwen3",
        {"num_hidden_layers": 6, "layer_types": [SLIDING, SLIDING, FULL] * 2, **WINDOWED},
    ),
}
_SPECIALS = ["<unk>", "<s>", "</s>"]
_SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 96,
    "intermediate_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "pad_token_id": None,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
}


def build(model_type, **settings):
    """An fp32 model whose weights bf16 holds exactly, and in which every weight matters."""
    head = {"head_dim": 32} if model_type == "qwen3" else {}
    config = AutoConfig.for_model(model_type, **deepcopy(_SIZES | head | settings))
    model = AutoModelForCausalLM.from_config(
        config, attn_implementation="eager", experts_implementation="eager"
    )
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        values = torch.randn(weight.shape, generator=generator)
        if "norm" in name or name.endswith("scale"):
            values = 1 + 0.3 * values
        else:
            values *= 0.5 if weight.ndim == 1 else weight.shape[-1] ** -0.5
        weight.data = values.bfloat16().float()
    for name, buffer in model.named_buffers():
        if name.endswith(("expert_bias", "correction_bias")):
            buffer.copy_(0.2 * torch.randn(buffer.shape, generator=generator).bfloat16())
        elif name.endswith("layer_scalar"):
            buffer.copy_((0.5 + torch.rand(1, generator=generator)).bfloat16())
    for module in model.modules():
        if hasattr(module, "limit"):  # older releases of transformers fix gpt-oss's at 7
            module.limit = config.swiglu_limit
    return model.eval()


def save_kind(kind, folder):
    model_type, settings = KINDS[kind]
    build(model_type, **settings).bfloat16().save_pretrained(folder)
    byte_level_tokenizer().save_pretrained(folder)
    return folder


def byte_level_tokenizer():
    """GPT-2's kind: tokens are runs of bytes, so one can end inside a character."""
    merges = [("Ġ", "a"), ("x", "a"), ("c", "y"), ("Ġ", "b"), ("a", "ð"), ("Ģ", "Ġ")]
    tokens = [*_SPECIALS, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    inner = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    inner.decoder = decoders.ByteLevel()
    return _wrapped(inner)


def byte_fallback_tokenizer():
    """Llama 2's kind: a word starts with "▁", and an unknown character becomes byte tokens."""
    merges = [("▁", "a"), ("x", "a"), ("c", "y"), ("▁", "b")]
    fallback = [f"<0x{byte:02X}>" for byte in range(256)]
    tokens = [*_SPECIALS, *fallback, *"▁abcxy", *map("".join, merges)]
    vocabulary = {token: i for i, token in enumerate(tokens)}
    inner = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    inner.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    inner.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    return _wrapped(inner)


def _wrapped(inner):
    inner.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    names = dict(zip(("unk_token", "bos_token", "eos_token"), _SPECIALS, strict=True))
    return PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=TEMPLATE, **names)


def copy(folder, to, *, without=(), **config):
    """A copy to damage or edit. Keywords replace entries of config.json."""
    to = shutil.copytree(folder, to / "model", ignore=shutil.ignore_patterns(*without))
    if config:
        path = to / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | config))
    return to


def edit_tensors(folder, edit):
    """`edit` changes the dict of tensors in place."""
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    edit(tensors)
    save_file(tensors, path, {"format": "pt"})
    return folder


def random_ids(length, seed=0):
    return random.Random(seed).choices(range(len(_SPECIALS), VOCAB), k=length)


def generate(llm, prompts, **params):
    """Greedy unless told otherwise. A prompt may be a list of token ids."""
    prompts = [{"prompt_token_ids": p} if isinstance(p, list) else p for p in prompts]
    return llm.generate(prompts, vk.SamplingParams(**{"temperature": 0} | params), use_tqdm=False)


def assert_idle(llm):
    engine = llm._engine
    scheduler = engine.scheduler
    assert not (scheduler.running or scheduler.waiting or engine._live)
    assert scheduler.cache.pool.available == engine.plan.num_blocks
