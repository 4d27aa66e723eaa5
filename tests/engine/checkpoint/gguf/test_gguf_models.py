"""Every architecture gives llama.cpp's logits, from a file that its converter wrote."""

import re

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from gguf import quants
from gguf_editing import NATIVE, contents, edited, quantized, write
from gguf_models import FILES, MODELS, TOKENS, model
from safetensors.torch import load_file
from tiny_models import TIERS, generate

import verikern as vk
from verikern.bench.quality import logits
from verikern.engine.checkpoint.gguf.architectures import ARCHITECTURES
from verikern.engine.models.common.families import families
from verikern.engine.planning import report
from verikern.reference.formats.weight_formats import WeightFormat

EXACT = {"backend": "reference", "dtype": "float32"}
#: llama.cpp keeps keys, values and GELU's table in fp16, and its logits were saved so. That is
#: 2^-11 a rounding, and the deepest of these models has some twenty in a row.
FROM_LLAMA_CPP = 20 * 2**-11


def logits_of(path, **options):
    return logits(vk.LLM(path, **EXACT | options)._engine, TOKENS)


def distance(actual, expected):
    return float((actual - expected).norm() / expected.norm())


@pytest.mark.parametrize("name", MODELS)
def test_the_logits_are_llama_cpps(name):
    expected = load_file(FILES / "logits.safetensors")[name].float()
    assert distance(logits_of(FILES / f"{name}.gguf"), expected) < FROM_LLAMA_CPP


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_the_logits_are_those_of_the_model_that_was_converted(name):
    with torch.no_grad():
        expected = model(name)(torch.tensor([TOKENS])).logits[0]
    assert distance(logits_of(FILES / f"{name}.gguf"), expected) < 2e-5


def test_every_family_and_every_architecture_has_a_file():
    wrappers = {"gemma3", "gemma4", "mistral3", "qwen3_5", "qwen3_5_moe"}
    assert {family for family, *_ in MODELS.values()} == set(families()) - wrappers
    assert {contents(name)[0]["general.architecture"] for name in MODELS} == set(ARCHITECTURES)


def older_latent_attention(tensors):
    keys = {"key_length": 10, "value_length": 10, "head_count_kv": 2}
    keys |= {"key_length_mla": None, "value_length_mla": None}
    changes = {}
    for at in ("blk.0.attn", "blk.1.attn"):
        k, v = tensors[f"{at}_k_b.weight"], tensors[f"{at}_v_b.weight"]
        both = np.concatenate([k.swapaxes(1, 2), v], 1).reshape(-1, v.shape[-1])
        changes |= {f"{at}_kv_b.weight": both, f"{at}_k_b.weight": None, f"{at}_v_b.weight": None}
    return {f"deepseek2.attention.{key}": value for key, value in keys.items()}, changes


def older_interleaved_projection(tensors):
    qkv, z = (f"blk.0.attn_{name}.weight" for name in ("qkv", "gate"))
    parts = *np.split(tensors[qkv], [8, 16]), tensors[z]
    both = np.concatenate([part.reshape(2, -1, 16) for part in parts], 1).reshape(-1, 16)
    return {}, {"blk.0.ssm_in.weight": both, qkv: None, z: None}


def older_period_of_attention(tensors):
    return {"qwen35.attention.recurrent_layers": None, "qwen35.full_attention_interval": 2}, {}


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("deepseek_v3", older_latent_attention),
        ("qwen3_next", older_interleaved_projection),
        ("qwen3_5", older_period_of_attention),
    ],
)
def test_a_file_as_earlier_converters_wrote_it(name, change, tmp_path):
    older = edited(name, tmp_path, *change(contents(name)[1]))
    assert torch.equal(logits_of(older), logits_of(FILES / f"{name}.gguf"))


@pytest.mark.parametrize(
    ("name", "types"),
    [
        ("mixtral", NATIVE),
        ("llama-fused", NATIVE[::-1]),
        ("qwen3_5", [Type.Q4_K]),
        ("qwen3_5", [Type.Q6_K]),
        ("qwen3_5", [Type.Q5_1]),
    ],
)
def test_codes_are_moved_and_not_changed(name, types, tmp_path, monkeypatch):
    path, plain = quantized(name, tmp_path, types)
    expected, llm = logits_of(plain), vk.LLM(path, backend=TIERS[-1], quantization="gguf")
    assert llm._engine.plan.weight_bytes < 1.1 * path.stat().st_size and not vk.notices()
    # Activations are rounded to 8 bits, and to bf16.
    assert distance(logits(llm._engine, TOKENS), expected) < 0.05
    monkeypatch.setattr(WeightFormat, "quantizes_activations", False)
    assert distance(logits_of(path), expected) < 2e-5


def test_a_type_without_kernels_is_widened_with_a_notice(tmp_path):
    path, plain = quantized("mistral", tmp_path, [Type.Q2_K, Type.Q4_K, Type.IQ3_S])
    assert distance(logits_of(path), logits_of(plain)) < 0.05
    (notice,) = vk.notices()
    assert re.search(r"IQ3_S, Q2_K weights .* take [\d.]+ MB of memory and not [\d.]+ MB", notice)


def test_only_unquantized_weights_are_converted(tmp_path):
    assert "int8" in vk.LLM(FILES / "mixtral.gguf", quantization="int8").explain()
    vk.LLM(FILES / "mixtral.gguf", quantization="gguf")
    path, _ = quantized("mistral", tmp_path, [Type.Q8_0])
    with pytest.raises(ValueError, match="already quantized"):
        vk.LLM(path, quantization="int4")


@pytest.mark.parametrize(
    ("name", "stored", "dtype"),
    [
        ("llama", np.float32, torch.float32),
        ("llama", np.float16, torch.float16),
        ("gemma3", np.float16, torch.bfloat16),
    ],
)
def test_the_dtype_is_the_files_but_gemma_is_never_in_fp16(name, stored, dtype, tmp_path):
    matrices = {key: one.astype(stored) for key, one in contents(name)[1].items() if one.ndim > 1}
    assert vk.LLM(edited(name, tmp_path, {}, matrices))._engine.plan.dtype == dtype


@pytest.mark.parametrize("most", [Type.F16, Type.F32])
def test_a_file_with_few_quantized_weights_runs_in_bf16(most, tmp_path):
    path, plain = quantized("llama", tmp_path, [Type.Q8_0])
    stored = np.float16 if most == Type.F16 else np.float32
    metadata, tensors = contents(plain)
    one = quants.quantize(tensors["blk.0.ffn_up.weight"], Type.Q8_0), Type.Q8_0
    tensors = {key: t.astype(stored) if t.ndim > 1 else t for key, t in tensors.items()}
    llm = vk.LLM(write(path, metadata, tensors | {"blk.0.ffn_up.weight": one}))
    assert llm._engine.plan.dtype == torch.bfloat16
    assert "bfloat16 with int8-g32 weights" in llm.explain()
    calls = [op["call"] for op in report.as_data(llm._engine.plan)["ops"] if op["op"] == "experts"]
    assert {call.partition(" mix=")[2] for call in calls} <= {"", "plain+int8-g32+plain"}
    assert any("mix=" in call for call in calls)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mixtral", "qwen3_5"])
def test_two_ranks_against_one(name, tmp_path):
    path, _ = quantized(name, tmp_path, NATIVE)
    one, two = (vk.LLM(path, tensor_parallel_size=ranks, **EXACT) for ranks in (1, 2))
    assert two._engine.plan.weight_bytes < 0.6 * one._engine.plan.weight_bytes
    # A sum in another order may round an activation to the next of its 255 steps.
    assert distance(logits(two._engine, TOKENS), logits(one._engine, TOKENS)) < 0.01
    assert len(generate(two, [TOKENS], max_tokens=4)[0].outputs[0].token_ids) == 4
