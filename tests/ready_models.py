"""Tiny models that are wide enough to quantize, and ready-quantized checkpoints of them."""

from quantized_checkpoints import (
    PROJECTIONS,
    awq,
    compressed_tensors,
    fp8,
    gptq,
    mxfp4,
    with_act_order,
)
from tiny_models import GPT_OSS, MOE

SIZES = {"hidden_size": 256, "head_dim": 32, "intermediate_size": 128}
MODELS = {
    "dense": ("llama", SIZES),
    "ragged": ("llama", SIZES | {"intermediate_size": 204}),
    "biased": ("llama", SIZES | {"attention_bias": True, "mlp_bias": True}),
    "mixtral": ("mixtral", SIZES | MOE),
    "qwen": ("qwen3_moe", SIZES | MOE | {"moe_intermediate_size": 128, "mlp_only_layers": [0]}),
    "granite": (
        "granitemoe",
        SIZES | MOE | {"tie_word_embeddings": True, "attention_multiplier": 0.2},
    ),
    "gpt_oss": ("gpt_oss", GPT_OSS | SIZES),
    "fused": ("phi3", {"hidden_size": 256, "intermediate_size": 128, "partial_rotary_factor": 0.5}),
}
INT8 = {"num_bits": 8, "type": "int", "strategy": "channel"}
FP8 = INT8 | {"type": "float"}
INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 64}
PER_TOKEN = {"strategy": "token", "dynamic": True}
W8A8 = {"weights": INT8, "input_activations": INT8 | PER_TOKEN}
AND_ROUTER_AND_HEAD = rf"{PROJECTIONS}|.*\.gate\.weight|lm_head\.weight"
#: The model, its writer, and the formats that it runs in.
READY = {
    "ct-w8a8": ("mixtral", compressed_tensors(W8A8), ["int8"]),
    "ct-fp8-tensor": (
        "biased",
        compressed_tensors({"weights": FP8 | {"strategy": "tensor"}}, ignore=()),
        ["fp8"],
    ),
    "ct-fp8-block": (
        "qwen",
        compressed_tensors({"weights": FP8 | {"strategy": "block", "block_structure": [128, 128]}}),
        ["fp8-g128"],
    ),
    "ct-w4a16-zp": (
        "qwen",
        compressed_tensors({"weights": INT4 | {"symmetric": False}}),
        ["int4-g64-zp"],
    ),
    "ct-w4a16-channel-zp": (
        "ragged",
        compressed_tensors({"weights": INT8 | {"num_bits": 4, "symmetric": False}}, ignore=()),
        ["int4-zp"],
    ),
    "ct-w8a16": ("ragged", compressed_tensors({"weights": INT8}), ["int8"]),
    "ct-w4a8": (
        "dense",
        compressed_tensors(W8A8 | {"weights": INT4, "format": "int-quantized"}),
        ["int4-g64"],
    ),
    "ct-mixed": (
        "dense",
        compressed_tensors(
            {"weights": INT4},
            {"weights": FP8, "targets": [r"re:.*\.[qkv]_proj"]},
            W8A8 | {"targets": ["lm_head"]},
            {"weights": INT4, "targets": ["Embedding"]},
            ignore=[r"re:model\.layers\.1\.mlp", "model.layers.0.self_attn.o_proj"],
        ),
        ["fp8", "int4-g64", "int8"],
    ),
    "fp8-block": ("ragged", fp8([128, 128]), ["fp8-g128"]),
    "fp8-block-stacked": (
        "granite",
        fp8([128, 128], r".*(1.*_proj|_linear)\.weight", ignored_layers=["layers.0.self_attn"]),
        ["fp8-g128"],
    ),
    "fp8-tensor": ("mixtral", fp8(suffix="_scale"), ["fp8"]),
    "awq": ("qwen", awq(128, modules_to_not_convert=["mlp.gate"]), ["int4-g128-zp"]),
    "awq-fused": ("fused", awq(32), ["int4-g32-zp"]),
    "awq-ragged": ("ragged", awq(32), ["int4-g32-zp"]),
    "gptq-v1": ("ragged", gptq(64, sym=False), ["int4-g64-zp"]),
    "gptq-v2": (
        "dense",
        gptq(32, False, r".*0.*_proj\.weight", checkpoint_format="gptq_v2", dynamic={"-:.*1": {}}),
        ["int4-g32-zp"],
    ),
    "gptq-act-order": ("mixtral", gptq(64, sym=False, desc_act=True), ["int4-g64-zp-order"]),
    "ct-act-order": (
        "dense",
        with_act_order(compressed_tensors({"weights": INT4})),
        ["int4-g64-order"],
    ),
    "ct-w8a16-groups-zp": (
        "dense",
        compressed_tensors({"weights": INT4 | {"num_bits": 8, "symmetric": False}}),
        ["int8-g64-zp"],
    ),
    "ct-mixed-mlp": (
        "dense",
        compressed_tensors(
            {"weights": INT4, "targets": [r"re:.*\.(gate|[qkvo])_proj"]},
            {"weights": INT4 | {"num_bits": 8}, "targets": [r"re:.*\.up_proj"]},
            ignore=(),
        ),
        ["int4-g64", "int8-g64"],
    ),
    "gptq-rows": (
        "mixtral",
        gptq(-1, True, AND_ROUTER_AND_HEAD, desc_act=True, lm_head=True),
        ["int4"],
    ),
    "mxfp4": ("gpt_oss", mxfp4(), ["mxfp4-g32"]),
}
