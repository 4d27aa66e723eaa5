"""A very small model for each of llama.cpp's architectures, and for each way that it stores one.

`files/` has them as llama.cpp's converter wrote them, with llama.cpp's logits. To write those anew:

    PYTHONPATH=tests python tests/engine/checkpoint/gguf/gguf_models.py PEERS [NAME ...]
"""

import json
import random
import re
import sys
import tempfile
from pathlib import Path

import tiny_tokenizers
from llama_cpp_tools import LlamaCpp
from safetensors.torch import load_file, save_file
from tiny_models import FULL, SLIDING, build, edit_tensors

FILES = Path(__file__).with_name("files")
VOCAB = 24
TOKENS = random.Random(0).choices(range(3, VOCAB), k=24)
_LINEAR, _TRAINED = "linear_attention", "original_max_position_embeddings"
_SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 16,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
}
_WIDE = {"head_dim": 8}
_LOCAL = {"num_local_experts": 3, "num_experts_per_tok": 2}
_EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2}
_QWEN_EXPERTS = _EXPERTS | {"moe_intermediate_size": 4, "shared_expert_intermediate_size": 12}
_YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, _TRAINED: 16}
_LLAMA_3 = _YARN | {"rope_type": "llama3", "low_freq_factor": 0.5, "high_freq_factor": 2.0}
_GRANITE = {
    "attention_multiplier": 0.75,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.5,
    "logits_scaling": 2.0,
    "tie_word_embeddings": True,
}
_GRANITE_4 = _GRANITE | {"shared_intermediate_size": 8, "mamba_n_heads": 4, "mamba_d_head": 8}
_GRANITE_4 |= {"mamba_d_state": 4, "mamba_chunk_size": 8}
_DELTA = _WIDE | {
    "num_hidden_layers": 2,
    "layer_types": [_LINEAR, FULL],
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5},
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 4,
    "linear_value_head_dim": 4,
}
_SECTIONS = {"rope_parameters": _DELTA["rope_parameters"] | {"mrope_section": [1, 1, 0]}}
_ROUTED = {
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 2,
    "topk_group": 1,
    "moe_intermediate_size": 4,
    "routed_scaling_factor": 1.5,
}
_DEEPSEEK = _ROUTED | {"num_hidden_layers": 2, "first_k_dense_replace": 1}
_LATENT = _DEEPSEEK | {
    "num_attention_heads": 2,
    "kv_lora_rank": 12,
    "q_lora_rank": 8,
    "qk_nope_head_dim": 6,
    "qk_rope_head_dim": 4,
    "v_head_dim": 10,
    "num_nextn_predict_layers": 0,
}
_LFM = {"num_hidden_layers": 2, "layer_types": ["conv", FULL]}
_GEMMA_4 = {
    "head_dim": 4,
    "global_head_dim": 8,
    "sliding_window": 8,
    "final_logit_softcapping": 2.0,
    "num_hidden_layers": 2,
    "layer_types": [SLIDING, FULL],
    "hidden_size_per_layer_input": 0,
}
_NEMOTRON = _WIDE | {
    "num_hidden_layers": 3,
    "mamba_num_heads": 4,
    "mamba_head_dim": 16,
    "n_groups": 2,
    "ssm_state_size": 4,
    "chunk_size": 8,
}
_FUSED = "--fuse-qkv", "--fuse-gate-up-exps"

#: The family, its settings, and the converter's flags.
MODELS = {
    "llama": ("llama", _WIDE | {"rope_parameters": _LLAMA_3}),
    "llama-fused": ("llama", {"attention_bias": True, "mlp_bias": True}, *_FUSED),
    "mistral": ("mistral", {"sliding_window": None}),
    "mixtral": ("mixtral", _LOCAL),
    "ministral3": (
        "ministral3",
        _WIDE
        | {
            "rope_parameters": _YARN
            | {"llama_4_scaling_beta": 0.5, "mscale": 1.0, "mscale_all_dim": 0.5}
        },
    ),
    "smollm3": ("smollm3", {"num_hidden_layers": 4}),
    "granite": ("granite", _GRANITE),
    "granitemoe": ("granitemoe", _GRANITE | _LOCAL),
    "granite4": (
        "granitemoehybrid",
        _GRANITE_4 | _LOCAL | {"num_hidden_layers": 2, "layer_types": [_LINEAR, FULL]},
    ),
    "granite4-dense": (
        "granitemoehybrid",
        _GRANITE_4
        | {"layer_types": [FULL], "position_embedding_type": "rope"}
        | {"num_local_experts": 0, "num_experts_per_tok": 0},
    ),
    "phi3": (
        "phi3",
        {
            "num_attention_heads": 2,
            "num_key_value_heads": 1,
            _TRAINED: 16,
            "rope_parameters": {"rope_type": "longrope", "rope_theta": 100.0}
            | {
                "partial_rotary_factor": 0.75,
                "short_factor": [1, 1.5, 2],
                "long_factor": [2, 4, 8],
            },
        },
    ),
    "olmoe": ("olmoe", _EXPERTS | {"num_key_value_heads": 4}),
    "gpt_oss": (
        "gpt_oss",
        _WIDE
        | _LOCAL
        | {"num_hidden_layers": 2, "sliding_window": 8, "swiglu_limit": 7.0}
        | {"rope_parameters": _YARN | {"truncate": True}},
    ),
    "qwen2": ("qwen2", {"rope_parameters": _YARN}),
    "qwen2_moe": ("qwen2_moe", _QWEN_EXPERTS),
    "qwen3": ("qwen3", _WIDE),
    "qwen3_moe": ("qwen3_moe", _WIDE | _QWEN_EXPERTS | {"norm_topk_prob": True}),
    "qwen3_next": ("qwen3_next", _DELTA | _QWEN_EXPERTS, "--no-mtp", *_FUSED),
    "qwen3_5": ("qwen3_5_text", _DELTA | _SECTIONS, "--no-mtp"),
    "qwen3_5_moe": ("qwen3_5_moe_text", _DELTA | _SECTIONS | _QWEN_EXPERTS, "--no-mtp"),
    "gemma3": (
        "gemma3_text",
        {"num_hidden_layers": 6, "head_dim": 8, "query_pre_attn_scalar": 8, "sliding_window": 8}
        | {"intermediate_size": 4, "num_attention_heads": 2, "num_key_value_heads": 1}
        | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "gemma4": (
        "gemma4_text",
        _GEMMA_4
        | {"num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2, "num_attention_heads": 2}
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "intermediate_size": 4}
        | {"hidden_size_per_layer_input": 4, "vocab_size_per_layer_input": VOCAB},
    ),
    "gemma4-moe": (
        "gemma4_text",
        _GEMMA_4
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "enable_moe_block": True}
        | {"num_experts": 3, "top_k_experts": 2, "moe_intermediate_size": 4},
    ),
    "glm4_moe": (
        "glm4_moe",
        _WIDE | _DEEPSEEK | {"use_qk_norm": True, "attention_bias": True},
    ),
    "glm4_moe_lite": ("glm4_moe_lite", _LATENT),
    "deepseek_v3": (
        "deepseek_v3",
        _LATENT | {"rope_parameters": _YARN | {"mscale": 0.75, "mscale_all_dim": 0.75}},
    ),
    "lfm2": ("lfm2", _LFM | {"block_auto_adjust_ff_dim": False}),
    "lfm2_moe": ("lfm2_moe", _LFM | _EXPERTS | {"moe_intermediate_size": 4, "num_dense_layers": 1}),
    "nemotron_h": ("nemotron_h", _NEMOTRON | {"hybrid_override_pattern": "M*-"}),
    "nemotron_h-moe": (
        "nemotron_h",
        _NEMOTRON
        | _ROUTED
        | {"hybrid_override_pattern": "M*E", "moe_latent_size": 8}
        | {"moe_shared_expert_intermediate_size": 12},
    ),
}
#: These have a tokenizer, and no logits.
TALKING = {
    "byte-level": tiny_tokenizers.byte_level,
    "sentencepiece": lambda: tiny_tokenizers.sentencepiece_model(
        model_type="bpe",
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        control_symbols=[tiny_tokenizers.START, tiny_tokenizers.END],
    ),
}
SAMPLING = {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "repetition_penalty": 1.05}


def model(name, **changes):
    built = build(MODELS[name][0], **_SIZES | MODELS[name][1] | changes)
    for key, weight in built.named_parameters():
        if name == "gemma3" and "norm" in key:  # with gains of 2, six layers magnify any rounding
            weight.data = (weight.data - 1).bfloat16().float()
    return built


def save(name, folder, **changes):
    """As such models were published, which is what the converter knows."""
    model(name, **changes).bfloat16().save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    match config["model_type"]:
        case "granitemoehybrid":
            kinds = config["layer_types"]
            config["layer_types"] = ["mamba" if one == _LINEAR else "attention" for one in kinds]
        case "nemotron_h":
            config["hybrid_override_pattern"] = MODELS[name][1]["hybrid_override_pattern"]
            config["num_hidden_layers"] = len(config.pop("layers_block_type"))
            if "E" not in config["hybrid_override_pattern"]:
                config = {k: v for k, v in config.items() if not re.search("expert|_group$", k)}
        case "deepseek_v3":
            config["scoring_func"] = "sigmoid"
        case "glm4_moe_lite":
            config |= {"scoring_func": "sigmoid", "first_k_dense_replace": 1}
        case "glm4_moe":
            config["num_nextn_predict_layers"] = 1
            edit_tensors(folder, _add_a_drafting_layer)
        case "gemma3_text" | "gemma4_text":  # the converter cuts the embedding to this
            vocabulary = {"model": {"vocab": [0] * config["vocab_size"]}, "added_tokens": []}
            (folder / "tokenizer.json").write_text(json.dumps(vocabulary))
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def _add_a_drafting_layer(tensors):
    last = {name: tensor for name, tensor in tensors.items() if ".layers.1." in name}
    tensors |= {name.replace(".1.", ".2.", 1): tensor.clone() for name, tensor in last.items()}
    norm = tensors["model.norm.weight"]
    tensors |= {f"model.layers.2.{name}.weight": norm.clone() for name in ("enorm", "hnorm")}
    tensors["model.layers.2.eh_proj.weight"] = norm.new_ones(len(norm), 2 * len(norm))


def save_talking(name, folder):
    build("llama", **_SIZES | {"vocab_size": 304, "tie_word_embeddings": True}).save_pretrained(
        folder
    )
    if isinstance(made := TALKING[name](), bytes):
        (folder / "tokenizer.model").write_bytes(made)
        settings = {
            "bos_token": "<s>",
            "eos_token": "</s>",
            "chat_template": tiny_tokenizers.CHATML,
        }
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    else:
        tiny_tokenizers.save(made, folder, tokenizer_class="PreTrainedTokenizerFast")
    (folder / "generation_config.json").write_text(json.dumps(SAMPLING))
    return folder


def write(llama_cpp, folder, names):
    """The logits are from the same weights in fp32, with which llama.cpp rounds the least."""
    jobs, path = [], FILES / "logits.safetensors"
    for name in names:
        source = (save_talking if name in TALKING else save)(name, folder / name)
        for kind, to in (("bf16", FILES), ("f32", folder))[: 1 + (name in MODELS)]:
            flags = MODELS.get(name, ())[2:]
            jobs.append([source, "--outtype", kind, "--outfile", to / f"{name}.gguf", *flags])
    llama_cpp.convert(jobs)
    logits = {name: one.clone() for name, one in load_file(path).items()} if path.exists() else {}
    for name in MODELS.keys() & names:
        logits[name] = llama_cpp.logits(folder / f"{name}.gguf", TOKENS).half()
    save_file(logits, path)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write(LlamaCpp(sys.argv[1], scratch), Path(scratch), sys.argv[2:] or [*MODELS, *TALKING])
