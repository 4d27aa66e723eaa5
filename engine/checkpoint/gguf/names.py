"""The name that GGUF has for each tensor of transformers'. One table serves every family."""

import re

#: A module's weight and bias keep their endings. Where a name stands twice, the first that a file
#: has is meant.
_IN_A_LAYER = {
    "attn_norm": "input_layernorm operator_norm norm",
    "attn_q": "self_attn.q_proj mixer.q_proj",
    "attn_k": "self_attn.k_proj mixer.k_proj",
    "attn_v": "self_attn.v_proj mixer.v_proj",
    "attn_qkv": "self_attn.qkv_proj linear_attn.in_proj_qkv",
    "attn_output": "self_attn.o_proj self_attn.out_proj mixer.o_proj",
    "attn_q_norm": "self_attn.q_norm self_attn.q_layernorm",
    "attn_k_norm": "self_attn.k_norm self_attn.k_layernorm",
    "attn_sinks.weight": "self_attn.sinks",
    "post_attention_norm": "post_attention_layernorm",
    # Latent attention
    "attn_q_a": "self_attn.q_a_proj",
    "attn_q_a_norm": "self_attn.q_a_layernorm",
    "attn_q_b": "self_attn.q_b_proj",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_kv_a_norm": "self_attn.kv_a_layernorm",
    "attn_kv_b": "self_attn.kv_b_proj",
    # Recurrences
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_in": "mamba.in_proj mixer.in_proj",
    "ssm_conv1d": "mamba.conv1d mixer.conv1d linear_attn.conv1d",
    "ssm_dt.bias": "mamba.dt_bias mixer.dt_bias linear_attn.dt_bias",
    "ssm_a": "mamba.A_log mixer.A_log linear_attn.A_log",
    "ssm_d": "mamba.D mixer.D",
    "ssm_norm": "mamba.norm mixer.norm linear_attn.norm",
    "ssm_out": "mamba.out_proj mixer.out_proj linear_attn.out_proj",
    "shortconv.in_proj": "conv.in_proj",
    "shortconv.conv": "conv.conv",
    "shortconv.out_proj": "conv.out_proj",
    # Experts
    "ffn_gate_inp": "mlp.gate mlp.router block_sparse_moe.router feed_forward.gate mixer.gate "
    "router.proj",
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias mixer.gate.e_score_correction_bias "
    "feed_forward.expert_bias",
    "ffn_gate_exps": "experts.gate_proj",
    "ffn_up_exps": "experts.up_proj",
    "ffn_down_exps": "experts.down_proj",
    "ffn_gate_up_exps.bias": "mlp.experts.gate_up_proj_bias",
    "ffn_down_exps.bias": "mlp.experts.down_proj_bias",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "ffn_gate_shexp": "mlp.shared_expert.gate_proj mlp.shared_experts.gate_proj "
    "shared_mlp.gate_proj",
    "ffn_up_shexp": "mlp.shared_expert.up_proj mlp.shared_experts.up_proj shared_mlp.up_proj "
    "mixer.shared_experts.up_proj",
    "ffn_down_shexp": "mlp.shared_expert.down_proj mlp.shared_experts.down_proj "
    "shared_mlp.down_proj mixer.shared_experts.down_proj",
    "ffn_latent_down": "mixer.fc1_latent_proj",
    "ffn_latent_up": "mixer.fc2_latent_proj",
    # MLPs
    "ffn_norm": "post_attention_layernorm pre_feedforward_layernorm ffn_norm",
    "ffn_gate": "mlp.gate_proj feed_forward.w1 shared_mlp.gate_proj",
    "ffn_up": "mlp.up_proj feed_forward.w3 shared_mlp.up_proj mixer.up_proj mlp.gate_up_proj",
    "ffn_down": "mlp.down_proj feed_forward.w2 shared_mlp.down_proj mixer.down_proj",
    "post_ffw_norm": "post_feedforward_layernorm",
    # Gemma 4
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "layer_output_scale.weight": "layer_scalar",
}
_OUTSIDE = {
    "token_embd": "model.embed_tokens backbone.embeddings",
    "output_norm": "model.norm backbone.norm_f",
    "token_embd_norm": "model.embedding_norm",
    "output": "lm_head",
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
_LAYER = re.compile(r"\w+\.layers\.(\d+)\.(?:(?:\w+\.)?experts\.(\d+)\.)?(.*)")


def _inverted(table: dict[str, str]) -> dict[str, list[str]]:
    names: dict[str, list[str]] = {}
    for ours, theirs in table.items():
        for module in theirs.split():
            for ending in ("", ".weight", ".bias"):
                names.setdefault(module + ending, []).append(ours + ending)
    return names


_NAMES_IN_A_LAYER, _NAMES_OUTSIDE = _inverted(_IN_A_LAYER), _inverted(_OUTSIDE)


def gguf_names(name: str) -> tuple[str, list[str], int | None]:
    """The layer's prefix, the names that may follow it, and which expert of that tensor it is."""
    if not (found := _LAYER.fullmatch(name)):
        return "", _NAMES_OUTSIDE.get(name, []), None
    layer, expert, rest = found.groups()
    names = _NAMES_IN_A_LAYER.get(rest if expert is None else f"experts.{rest}", [])
    return f"blk.{layer}.", names, None if expert is None else int(expert)
