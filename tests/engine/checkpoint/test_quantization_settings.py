"""Every key of a checkpoint's quantization settings is honoured, harmless, or refused by name."""

import json
import re

import pytest
import torch
import transformers
from tiny_models import copy, edit_tensors

import verikern as vk
from verikern.engine.checkpoint.quantization import read_quantization

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False, "sym": True}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm", "zero_point": True}
ARGUMENTS = {"num_bits": 8, "type": "int", "symmetric": True, "observer": "minmax"}
#: With the keys that older writers left in published checkpoints.
PUBLISHED = {
    "auto-gptq": GPTQ
    | {"damp_percent": 0.01, "true_sequential": True, "static_groups": False}
    | {"model_name_or_path": None, "model_file_base_name": "model", "is_marlin_format": False},
    "optimum": GPTQ
    | {"batch_size": 1, "dataset": "c4", "tokenizer": None, "pad_token_id": 0, "model_seqlen": 4096}
    | {"use_exllama": True, "exllama_config": {"version": 1}, "use_cuda_fp16": False}
    | {"block_name_to_quantize": "model.layers", "cache_block_outputs": True},
    "auto-round": GPTQ
    | {"autoround_version": "0.5.1", "provider": "auto-round", "data_type": "int", "act_bits": 16}
    | {"iters": 1000, "lr": 0.001, "nsamples": 512, "scale_dtype": "torch.float16"}
    | {"super_bits": None, "dynamic": {"+:.*attn": {"bits": 8, "act_bits": 16}, "-:.*gate": {}}},
    "auto-awq": AWQ
    | {"backend": "autoawq", "do_fuse": False, "fuse_max_seq_len": None, "modules_to_fuse": None},
    "deepseek": {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3"}
    | {"weight_block_size": [128, 128], "scale_fmt": "ue8m0"},
    "gpt-oss": {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]},
    "neural-magic": {
        "quant_method": "compressed-tensors",
        "format": "int-quantized",
        "quantization_status": "frozen",
        "global_compression_ratio": 1.2,
        "ignore": ["lm_head"],
        "kv_cache_scheme": ARGUMENTS | {"type": "float", "strategy": "tensor"},
        "sparsity_config": {"format": "dense", "global_sparsity": 1.4, "targets": None},
        "config_groups": {
            "group_0": {
                "targets": ["Linear"],
                "weights": ARGUMENTS | {"strategy": "channel", "observer_kwargs": {}},
                "input_activations": ARGUMENTS | {"strategy": "token", "dynamic": True},
                "output_activations": ARGUMENTS | {"block_structure": None},
            }
        },
    },
}
#: These are harmless whole, and "dynamic" and "config_groups" have names for keys.
UNCHECKED = "exllama_config", "observer_kwargs", "-:.*gate", "dynamic", "config_groups"


def read(settings, **side_files):
    return read_quantization({"quantization_config": settings}, side_files)


def with_a_novel_key(settings, path=""):
    """The settings with the key at each depth in turn, and its path."""
    if not path.removesuffix(".").endswith(UNCHECKED):
        yield settings | {"novel": False}, f"{path}novel"
    for key, value in settings.items():
        if isinstance(value, dict):
            for changed, name in with_a_novel_key(value, f"{path}{key}."):
                yield settings | {key: changed}, name


@pytest.mark.parametrize("settings", PUBLISHED.values(), ids=PUBLISHED)
def test_known_keys_are_read_and_any_other_is_named(settings):
    assert read(settings).packings == read(settings | {"novel": None}).packings
    for changed, name in with_a_novel_key(settings):
        with pytest.raises(vk.UnsupportedError, match=re.escape(f": {name}=False is not impl")):
            read(changed)


@pytest.mark.parametrize("name", ["GPTQ", "Awq", "FineGrainedFP8", "Mxfp4"])
def test_all_the_keys_that_transformers_writes_are_known(name):
    config = getattr(transformers, f"{name}Config")(**{"bits": 4} if name == "GPTQ" else {})
    assert read(json.loads(config.to_json_string(use_diff=False))).packings


@pytest.mark.parametrize("method", ["gptq", "awq", "fp8"])
def test_a_pattern_that_excludes_wins_wherever_it_stands(method):
    rule = read({"quant_method": method, "dynamic": {"+:.*": {}, "-:.*mlp": {}}}).rule
    assert rule("0.attn.q_proj", "Linear") and not rule("0.mlp.up_proj", "Linear")


def test_patterns_keep_the_side_files_order_as_config_json_is_sorted():
    patterns = {"+:.*o_proj": {"group_size": 32}, "+:.*attn": {"group_size": 64}}
    in_config = GPTQ | {"dynamic": dict(sorted(patterns.items()))}
    rule = read(in_config, side=GPTQ | {"dynamic": patterns}).rule
    assert [rule(f"attn.{part}_proj", "Linear").columns for part in "oq"] == [32, 64]


def test_a_side_file_may_differ_in_what_is_harmless():
    side = {"w_bit": 4, "q_group_size": 128, "version": "GEMM", "zero_point": True}
    assert read(AWQ, side=side).packings == read(AWQ).packings
    assert read(GPTQ | {"damp_percent": 0.1}, side=GPTQ | {"damp_percent": 0.01}).packings


@pytest.mark.parametrize(
    ("settings", "name", "side", "kind", "message"),
    [
        (GPTQ, "quantize", {"rotation": "hadamard"}, vk.UnsupportedError, ": rotation='hadamard'"),
        (GPTQ, "quantize", {"desc_act": True}, ValueError, " and config.json disagree on desc_act"),
        (GPTQ, "quantize", {"sym": False}, ValueError, " and config.json disagree on sym"),
        (AWQ, "quant", {"version": "GEMV"}, vk.UnsupportedError, ": version='gemv'"),
        (AWQ, "quant", {"q_group_size": 64}, ValueError, ": group_size is 128, but q_group_size"),
    ],
)
def test_a_side_file_is_refused_by_name(plain, tmp_path, settings, name, side, kind, message):
    folder = copy(plain("dense"), tmp_path, without=["model.*"], quantization_config=settings)
    (folder / f"{name}_config.json").write_text(json.dumps(side))
    with pytest.raises(kind, match=re.escape(f"{name}_config.json{message}")):
        vk.LLM(folder)


def test_a_layer_without_the_kv_scales_that_others_have_is_not_quantized(tiny, tmp_path):
    scales = {f"model.layers.0.self_attn.{part}_scale": torch.tensor(0.5) for part in "kv"}
    folder = edit_tensors(copy(tiny("dense"), tmp_path), lambda tensors: tensors.update(scales))
    vk.LLM(folder)
    assert not vk.notices()
    layouts = [s.layout for s in vk.LLM(folder, kv_cache_dtype="fp8")._engine.plan.cache.states]
    assert [layout.format.name for layout in layouts] == ["fp8", "auto"]
    with pytest.raises(ValueError, match=r"layers\.1\.self_attn\.k_scale; add \[1\] to"):
        vk.LLM(folder, kv_cache_dtype="fp8", kv_cache_dtype_skip_layers=[])
