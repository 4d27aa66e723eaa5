"""KV formats, skipped layers and hybrid models, through the engine."""

import ctypes
import logging
import math
import mmap
from itertools import product

import numpy as np
import pytest
import torch
from tiny_models import GPT_OSS, assert_idle, build, copy, edit_tensors, generate, random_ids

import verikern as vk
from verikern.bench.quality import logits
from verikern.engine.cache.retention import BLOCK_SIZE
from verikern.engine.loading import model
from verikern.engine.planning import report
from verikern.engine.planning.options import Options
from verikern.reference.formats.kv_formats import KV_FORMATS
from verikern.registry.device import device_label

BUDGET = 3_000_000
TOKENS = random_ids(100)
SLIDES = {"full": set(), "sliding": set(range(6)), "hybrid": {0, 1, 3, 4}}


def stored(llm, layer):
    """The keys and values in the first block, after a prompt that fills it."""
    generate(llm, [TOKENS[:BLOCK_SIZE]], max_tokens=1)
    engine = llm._engine
    pages = list(filter(None, engine.runner.states))[layer].memory
    return torch.stack(
        engine.plan.cache.states[layer].layout.read(pages, torch.arange(BLOCK_SIZE))
    ).float()


def with_tensors(folder, to, added):
    names = {f"model.layers.{name}": torch.tensor(value) for name, value in added.items()}
    return edit_tensors(copy(folder, to), lambda tensors: tensors.update(names))


@pytest.mark.parametrize("kind", SLIDES)
@pytest.mark.parametrize("name", KV_FORMATS)
def test_every_format_and_skip_list_generates_in_the_bytes_it_reports(tiny, kind, name):
    for skip, skipped in [
        (None, {0, 1, 4, 5} if name.startswith("turboquant") else set()),
        ([], set()),
        ([0, "3"], {0, 3}),
        (["sliding_window"], SLIDES[kind]),
        (["full_attention", 1], set(range(6)) - SLIDES[kind] | {1}),
    ]:
        llm = vk.LLM(
            tiny(kind),
            kv_cache_dtype=name,
            kv_cache_dtype_skip_layers=skip,
            kv_cache_memory_bytes=BUDGET,
        )
        for result in generate(llm, [TOKENS, TOKENS[:3]], max_tokens=4, ignore_eos=True):
            assert result.outputs[0].finish_reason == "length"
        assert_idle(llm)
        runner, data = llm._engine.runner, report.as_data(llm._engine.plan)
        cache = data["kv_cache"]
        assert cache["formats"] == ["auto" if i in skipped else name for i in range(6)]
        assert cache["page_bytes"] == [one.memory.shape[1] for one in runner.states if one]
        assert data["memory"]["kv_cache"] == runner.pool.nbytes
        assert BUDGET - cache["block_bytes"] < runner.pool.nbytes <= BUDGET


@pytest.mark.parametrize("name", KV_FORMATS)
def test_a_pool_full_of_nan_gives_the_same_as_a_zeroed_one(tiny, name):
    options = {"kv_cache_dtype": name, "kv_cache_memory_bytes": BUDGET}
    clean, dirty = (vk.LLM(tiny("hybrid"), **options)._engine for _ in range(2))
    dirty.runner.pool.fill_(0xFF)
    assert torch.equal(logits(dirty, TOKENS), logits(clean, TOKENS))


@pytest.mark.parametrize("name", KV_FORMATS)
def test_how_layers_share_blocks_does_not_change_the_result(tiny, tmp_path, name, monkeypatch):
    """Within the window, a hybrid model is the same function as one of full layers."""
    # The calibration's text is longer than the window.
    monkeypatch.setattr(model, "calibrated", lambda decoder, *_: decoder)
    full = copy(tiny("hybrid"), tmp_path, layer_types=["full_attention"] * 6)
    engines = [vk.LLM(folder, kv_cache_dtype=name)._engine for folder in (tiny("hybrid"), full)]
    assert len(engines[0].plan.cache.groups) > len(engines[1].plan.cache.groups)
    assert torch.equal(*(logits(engine, TOKENS[:40]) for engine in engines))


def test_fp8_with_layer_0_skipped_leaves_it_exact(tiny):
    plain = vk.LLM(tiny("dense"))
    mixed = vk.LLM(tiny("dense"), kv_cache_dtype="fp8", kv_cache_dtype_skip_layers=[0])
    assert torch.equal(stored(mixed, 0), stored(plain, 0))
    values, exact = stored(mixed, 1)[1], stored(plain, 1)[1]  # keys are calibrated as well
    assert torch.equal(values, exact.to(torch.float8_e4m3fn).float())
    elements = BLOCK_SIZE * 2 * 2 * 24
    assert mixed._engine.plan.cache.block_bytes == elements * 2 + elements


@pytest.mark.parametrize(
    "names",
    [
        ("k_scale", "v_scale"),
        ("attn.k_scale", "attn.v_scale"),
        ("k_proj.k_scale", "v_proj.v_scale"),
    ],
)
def test_shipped_scales_are_used(tiny, tmp_path, names):
    scales = 2.0**-9, 2.0**6  # keys saturate, and values fall among the subnormals
    added = {f"{i}.self_attn.{n}": s for i in range(2) for n, s in zip(names, scales, strict=True)}
    llm = vk.LLM(with_tensors(tiny("dense"), tmp_path, added), kv_cache_dtype="fp8")
    scale = torch.tensor(scales).view(2, 1, 1, 1)
    codes = (stored(vk.LLM(tiny("dense")), 0) / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
    assert torch.equal(stored(llm, 0), codes.float() * scale)
    assert not [notice for notice in vk.notices() if "scale" in notice]


@pytest.mark.parametrize(
    ("added", "message"),
    [
        ({"k_scale": 1.0}, "lacks the tensor model.layers.0.self_attn.v_scale"),
        ({"k_scale": 0.0, "v_scale": 1.0}, "k_scale must be a positive scale"),
        ({"k_scale": 1.0, "v_scale": math.nan}, "v_scale must be a positive scale"),
        ({"k_scale": [1.0, 2.0], "v_scale": [1.0, 2.0]}, "k_scale: only one KV scale"),
    ],
)
def test_unusable_scales_are_named(tiny, tmp_path, added, message):
    added = {f"0.self_attn.{name}": value for name, value in added.items()}
    with pytest.raises((ValueError, vk.UnsupportedError), match=message):
        vk.LLM(with_tensors(tiny("dense"), tmp_path, added), kv_cache_dtype="fp8")


def test_a_layer_without_the_scales_that_others_have_is_named(tiny, tmp_path):
    added = {"0.self_attn.k_scale": 0.5, "0.self_attn.v_scale": 0.5}
    vk.LLM(with_tensors(tiny("dense"), tmp_path, added), kv_cache_dtype="fp8")
    assert any("model.layers.1.self_attn.k_scale" in notice for notice in vk.notices())


@pytest.mark.parametrize("offset", [0, 200])
@pytest.mark.parametrize(
    ("family", "name", "scale", "is_shifted"),
    [
        ("qwen2", "fp8", None, True),
        ("qwen2", "fp8", 0.5, False),
        ("gpt_oss", "fp8", None, False),
        ("gpt_oss", "turboquant_4bit_nc", None, False),
    ],
)
def test_keys_with_a_shared_offset_stay_accurate_or_their_layer_is_named(
    tmp_path, family, name, scale, is_shifted, offset
):
    def edit(tensors):
        tensors["model.layers.1.self_attn.k_proj.bias"].view(4, -1)[:, -1] += offset  # slowest pair
        for layer, part in product(range(2), "kv") if scale else ():
            tensors[f"model.layers.{layer}.self_attn.{part}_scale"] = torch.tensor(scale)

    build(family, **GPT_OSS if family == "gpt_oss" else {}).bfloat16().save_pretrained(tmp_path)
    options = {"kv_cache_dtype": name, "kv_cache_dtype_skip_layers": []}
    quantized = vk.LLM(edit_tensors(tmp_path, edit), **options)._engine
    if offset and not is_shifted:
        (notice,) = vk.notices()
        assert "layer 1 share a large offset" in notice and "kv_cache_dtype_skip_layers" in notice
        return
    assert not vk.notices()
    p, q = (logits(e, TOKENS).log_softmax(-1) for e in (vk.LLM(tmp_path)._engine, quantized))
    assert (p.exp() * (p - q)).sum(-1).mean() < 0.02


@pytest.mark.parametrize("skip", [1, "1", torch.tensor(1), torch.tensor([1]), np.array(1)])
def test_a_layer_to_skip_may_be_any_kind_of_integer(tiny, skip):
    options = Options(kv_cache_dtype="fp8", kv_cache_dtype_skip_layers=skip)
    assert model.Model(tiny("dense"), options).plan.skipped_layers == [1]


def test_the_default_skip_is_said(tiny, caplog):
    caplog.set_level(logging.INFO, "verikern")
    vk.LLM(tiny("full"), kv_cache_dtype="turboquant_k8v4", kv_cache_dtype_skip_layers=[])
    assert "skips" not in caplog.text
    vk.LLM(tiny("full"), kv_cache_dtype="turboquant_k8v4")
    assert "skips layers 0, 1, 4, 5, which keep bfloat16 by default" in caplog.text


def test_the_start_up_line(tiny, tmp_path, caplog):
    caplog.set_level(logging.INFO, "verikern")
    token_bytes = 2 * 2 * 2 * 24 * 2  # layers, key and value, heads, head size, bf16
    folder = copy(tiny("dense"), tmp_path, max_position_embeddings=4096)
    vk.LLM(folder, kv_cache_memory_bytes=43_648 * token_bytes)
    assert caplog.messages[-1] == (
        "CPU KV cache size: 43,648 tokens, Maximum concurrency for 4,096 tokens per request: 10.66x"
    )
    assert [device_label(device) for device in ("cuda", "cpu", "xpu")] == ["GPU", "CPU", "XPU"]


@pytest.mark.parametrize("kind", SLIDES)
def test_a_length_cut_to_fit_is_said_and_can_be_reached(tiny, kind, caplog):
    caplog.set_level(logging.INFO, "verikern")
    llm = vk.LLM(tiny(kind), kv_cache_memory_bytes=150_000, max_num_batched_tokens=100)
    length = llm._engine.plan.max_model_len
    assert f"max_model_len is cut from 512 to {length}" in caplog.text
    for result in generate(llm, [random_ids(length - 1), [5]], max_tokens=None, ignore_eos=True):
        assert len(result.prompt_token_ids) + len(result.outputs[0].token_ids) == length


def test_a_sliding_model_outgrows_its_cache(tiny):
    llm = vk.LLM(tiny("sliding"), kv_cache_memory_bytes=150_000, max_num_batched_tokens=16)
    assert llm._engine.plan.num_blocks * BLOCK_SIZE < 200
    (result,) = generate(llm, [random_ids(500)], max_tokens=12, ignore_eos=True)
    assert len(result.outputs[0].token_ids) == 12


def test_the_pool_is_not_touched_until_it_is_used(tiny):
    def is_resident(tensor):
        flags = (ctypes.c_ubyte * (tensor.nbytes // mmap.PAGESIZE))()
        arguments = ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(len(flags) * mmap.PAGESIZE)
        assert ctypes.CDLL(None).mincore(*arguments, flags) == 0
        return any(flag & 1 for flag in flags)

    llm = vk.LLM(tiny("hybrid"), kv_cache_memory_bytes=16 << 20)
    first_half, second_half = llm._engine.runner.pool.flatten().tensor_split([8 << 20])
    assert not is_resident(first_half)
    generate(llm, [TOKENS])
    assert is_resident(first_half) and not is_resident(second_half)
