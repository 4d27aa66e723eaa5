"""Checkpoints with the shapes of published models, and random weights."""

import json
import math
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from verikern.engine.models.common.families import describe

Config = dict[str, Any]

_SHARD_BYTES = 2**30
_PERIOD = 1_000_003  # a prime, so that no two rows of a matrix are alike

QWEN: Config = {
    "architectures": ["Qwen3_5ForCausalLM"],
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 6,
    "full_attention_interval": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "mtp_num_hidden_layers": 0,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_section": [11, 11, 10],
    },
}
GEMMA: Config = {
    "architectures": ["Gemma4ForCausalLM"],
    "model_type": "gemma4_text",
    "vocab_size": 262144,
    "hidden_size": 1536,
    "intermediate_size": 6144,
    "num_hidden_layers": 35,
    "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
    "num_attention_heads": 8,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "global_head_dim": 512,
    "sliding_window": 512,
    "num_kv_shared_layers": 20,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 256,
    "final_logit_softcapping": 30.0,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        "full_attention": {
            "rope_type": "proportional",
            "rope_theta": 1e6,
            "partial_rotary_factor": 0.25,
        },
    },
}
GRANITE: Config = {
    "architectures": ["GraniteMoeHybridForCausalLM"],
    "model_type": "granitemoehybrid",
    "vocab_size": 100352,
    "hidden_size": 768,
    "intermediate_size": 2048,
    "shared_intermediate_size": 2048,
    "num_hidden_layers": 32,
    "layer_types": ["attention" if i in (10, 13, 17, 27) else "mamba" for i in range(32)],
    "num_attention_heads": 12,
    "num_key_value_heads": 4,
    "position_embedding_type": "nope",
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "mamba_expand": 2,
    "mamba_n_heads": 48,
    "mamba_n_groups": 1,
    "mamba_d_head": 32,
    "mamba_d_state": 128,
    "mamba_d_conv": 4,
    "attention_multiplier": 0.015625,
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.246,
    "logits_scaling": 3.0,
}
#: The first 4 of its 47 layers.
GLM: Config = {
    "architectures": ["Glm4MoeLiteForCausalLM"],
    "model_type": "glm4_moe_lite",
    "vocab_size": 154880,
    "tie_word_embeddings": False,
    "hidden_size": 2048,
    "intermediate_size": 10240,
    "num_hidden_layers": 4,
    "num_attention_heads": 20,
    "num_key_value_heads": 20,
    "kv_lora_rank": 512,
    "q_lora_rank": 768,
    "qk_nope_head_dim": 192,
    "qk_rope_head_dim": 64,
    "v_head_dim": 256,
    "first_k_dense_replace": 1,
    "n_routed_experts": 64,
    "n_shared_experts": 1,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 1536,
    "scoring_func": "sigmoid",
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.8,
    "rope_theta": 1e6,
}
_USUAL: Config = {
    "dtype": "bfloat16",
    "tie_word_embeddings": True,
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 32768,
}


def save(config: Config, folder: Path) -> str:
    """It has no tokenizer. A folder that already holds this model is left as it is."""
    config, path = _USUAL | config, folder / "config.json"
    if path.exists() and json.loads(path.read_bytes()) == config:
        return str(folder)
    folder.mkdir(parents=True)
    files = {}
    for number, shard in enumerate(_shards(config)):
        save_file(shard, folder / (name := f"model-{number}.safetensors"))
        files |= dict.fromkeys(shard, name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    path.write_text(json.dumps(config))
    return str(folder)


def _shards(config: Config) -> Iterator[dict[str, Tensor]]:
    model, shard = describe(config), dict[str, Tensor]()
    blocks = model.vocabulary, *model.blocks
    parts = (part for block in blocks for part in block.all_parts(torch.bfloat16).values())
    shapes = {param.key.name: param.key.shape for part in parts for param in part.params()}
    noise = torch.randn(_PERIOD, generator=torch.Generator().manual_seed(0))
    for name, shape in shapes.items():
        if sum(tensor.nbytes for tensor in shard.values()) > _SHARD_BYTES:
            yield shard
            shard = {}
        values, size = noise.roll(random.Random(name).randrange(_PERIOD)), math.prod(shape)
        if len(shape) > 1:
            values = values / math.sqrt(shape[-1])
        else:  # a large bias in a router would send every token to the same experts
            values = 0.01 * values + (not name.endswith("bias"))
        shard[name] = values[:size].bfloat16().repeat(-(-size // _PERIOD))[:size].view(shape)
    yield shard
