"""`verikern quantize` writes what verikern and transformers both read, whole or not at all."""

import functools
import json
import logging
import os
import resource
import shutil
import signal
import weakref
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from tiny_models import KINDS, build, byte_level_tokenizer, copy, edit_tensors, random_ids
from transformers import AutoModelForCausalLM, conversion_mapping

import verikern as vk
from verikern.bench import quality
from verikern.cli.main import main
from verikern.engine.loading.blockwise import Blockwise
from verikern.engine.quantizing import folder as folders
from verikern.engine.quantizing import quantize as quantizing
from verikern.engine.quantizing.samples import MOST_WINDOWS, WINDOW, calibration_windows
from verikern.reference.formats.weight_formats import WeightFormat

TOKENS = random_ids(48)
#: Sizes that whole groups fill, for the kinds that have these settings.
WHOLE = {
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 96,
    "shared_intermediate_size": 64,
    "block_multiple_of": 32,
    "moe_latent_size": 64,
}
OTHERS = {
    "tied": ("llama", {"tie_word_embeddings": True, "hidden_size": 128, "mlp_bias": True}),
    "granite": ("granitemoe", KINDS["moe"][1] | {"tie_word_embeddings": True}),
    "ragged": ("mixtral", KINDS["moe"][1] | {"intermediate_size": 70}),
}
QUICK = "granite", "moe", "borrowing"
EVERY = [
    pytest.param(kind, marks=[pytest.mark.slow] * (kind not in QUICK))
    for kind in (*OTHERS, *KINDS)
    if kind not in ("gpt_oss", "full", "sliding")
]


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "sample.txt"
    path.write_text("".join(chr(32 + i % 95) for i in random_ids(1500)))
    return path


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    @functools.cache
    def save(kind):
        model_type, settings = (KINDS | OTHERS)[kind]
        sizes = {key: size for key, size in WHOLE.items() if key in settings}
        model = build(model_type, **{"intermediate_size": 128} | settings | sizes)
        model.bfloat16().save_pretrained(folder := tmp_path_factory.mktemp(kind))
        byte_level_tokenizer().save_pretrained(folder)
        return folder

    return save


@pytest.fixture
def run(source, text, tmp_path, capsys):
    """Quantizes into tmp_path/out/model."""

    def call(model=None, *flags, code=0):
        capsys.readouterr()
        arguments = model or source("tied"), "-o", tmp_path / "out/model", "--text", text, *flags
        assert main(["quantize", *map(str, arguments)]) == code
        return capsys.readouterr()

    yield call
    logging.getLogger("verikern").setLevel(logging.NOTSET)


def distance(one, other):
    """The median over positions, as rounding sends a few tokens to other experts."""
    return ((one - other).norm(dim=1) / other.norm(dim=1)).median()


def logits(folder, **options):
    return quality.logits(vk.LLM(folder, max_model_len=64, **options)._engine, TOKENS)


def name_the_experts(model_type, monkeypatch):
    """With the manual's own example."""
    page = (Path(__file__).parents[3] / "docs/quantization.md").read_text()
    (example,) = (part for part in page.split("```") if "WeightConverter" in part)
    monkeypatch.setattr(conversion_mapping, "_checkpoint_conversion_mapping_cache", None)
    exec(example.partition("\n")[2].replace('"granitemoe"', repr(model_type)), {})


@pytest.mark.parametrize("kind", EVERY)
def test_verikern_and_transformers_read_the_same_model(source, text, tmp_path, monkeypatch, kind):
    pytest.importorskip("compressed_tensors")
    quantizing.quantize(str(source(kind)), out := tmp_path / "model", text)
    if unknown := [notice for notice in vk.notices() if "random ones" in str(notice)]:
        name_the_experts((KINDS | OTHERS)[kind][0], monkeypatch)
    assert bool(unknown) == (kind in ("granite", "mamba", "side_by_side"))
    exact = logits(source(kind))
    converted = distance(logits(source(kind), quantization="int4"), exact)
    # Random weights give calibration little to find, and its groups are twice as long.
    assert 0 < distance(logits(out), exact) < 1.5 * converted
    assert len(vk.notices()) == len(unknown)  # the reference would have left one

    theirs, report = AutoModelForCausalLM.from_pretrained(
        out, dtype=torch.float32, experts_implementation="eager", output_loading_info=True
    )
    torch.nn.Module.float(theirs)  # it leaves experts in their scales' dtype
    # Gemma's embed_scale is in no checkpoint, and follows from the config.
    assert not [key for keys in report.values() for key in keys if "embed_scale" not in key]
    monkeypatch.setattr(WeightFormat, "quantizes_activations", False)
    ours = logits(out, backend="reference", dtype="float32")
    with torch.no_grad():  # it rounds about thirty matrices to bf16 as it decodes them
        assert distance(theirs(torch.tensor([TOKENS])).logits[0], ours) < 30**0.5 * 2**-9


@pytest.mark.parametrize("kind", ["borrowing", "delta_moe", "latent"])
def test_a_block_at_a_time_gives_the_engines_bits(tiny, kind):
    cut, model = [random_ids(100, seed) for seed in range(2)], quantizing.opened(tiny(kind))
    apart = list(quality.blockwise_predictions(model, cut))
    assert torch.equal(torch.cat(apart), torch.cat(list(quality.predictions(model.load(), cut))))


def test_it_prints_the_size_and_the_kl_and_copies_the_rest(run, source, tmp_path, monkeypatch):
    monkeypatch.setattr(folders, "_SHARD_BYTES", 100_000)
    (out := tmp_path / "out/model").mkdir(parents=True)
    printed = run(None, "--json")
    result, shards = json.loads(printed.out), list(out.glob("model-*-of-*.safetensors"))
    assert "Quantizing: 100%" in printed.err
    assert len(shards) > 1 and result["bytes"] == sum(path.stat().st_size for path in shards)
    assert {path.stat().st_mode for path in out.iterdir()} == {
        out.stat().st_mode & 0o666 | 0o100000
    }
    engines = [vk.LLM(folder)._engine for folder in (source("tied"), out)]
    cut = quality.windows(quantizing.opened(out).prompts().tokenizer, quality.TEXT)[:8]
    expected = quality.compare(*(quality.predictions(engine, cut) for engine in engines), cut)
    assert result["kl"] == expected["kl"] > 0
    for path in source("tied").iterdir():
        if path.name not in ("config.json", "model.safetensors"):
            assert (out / path.name).read_bytes() == path.read_bytes()
    assert os.listdir(out.parent) == ["model"]


def test_it_beats_conversion_on_the_kind_of_text_that_it_saw(source, tmp_path):
    (text := tmp_path / "digits.txt").write_text("".join(str(i % 10) for i in random_ids(4000)))
    quantizing.quantize(str(folder := source("dense")), out := tmp_path / "model", text)
    digits = "".join(str(i % 10) for i in random_ids(200, seed=1))
    ids = quantizing.opened(out).prompts().tokenizer.encode(digits, add_special_tokens=True)
    exact, converted, ours = (
        quality.logits(llm._engine, ids)
        for llm in (vk.LLM(folder), vk.LLM(folder, quantization="int4"), vk.LLM(out))
    )
    assert distance(ours, exact) < 0.8 * distance(converted, exact)


def test_experts_that_see_no_tokens_are_still_rounded_well(source, tmp_path):
    def never_chosen(tensors):  # a tie goes to the first experts
        for name in tensors:
            tensors[name] *= not name.endswith("gate.weight")

    folder = edit_tensors(copy(source("moe"), tmp_path), never_chosen)
    (text := tmp_path / "text.txt").write_text("?" * WINDOW)
    quantizing.quantize(str(folder), out := tmp_path / "out", text)
    x, ids, ones = torch.randn(50, 96).bfloat16(), torch.full((50, 1), 4).int(), torch.ones(50, 1)
    outputs = [torch.empty_like(x) for _ in range(3)]
    llms = vk.LLM(folder), vk.LLM(folder, quantization="int4"), vk.LLM(out)
    for llm, output in zip(llms, outputs, strict=True):
        llm._engine.decoder.blocks[-1].parts["experts"].bind(x, ids, ones, output)()
    exact, converted, ours = (output.float() for output in outputs)
    assert (ours - exact).norm() < 1.1 * (converted - exact).norm()


def test_one_block_is_in_memory_at_a_time(source, text, tmp_path, monkeypatch):
    load, kernels, most = Blockwise.load, weakref.WeakSet(), []

    def counted(self, one):
        loaded = load(self, one)
        kernels.update([loaded.parts["experts"]] if "experts" in loaded.parts else [])
        most.append(len(kernels))
        return loaded

    monkeypatch.setattr(Blockwise, "load", counted)
    quantizing.quantize(str(source("moe")), tmp_path / "model", text)
    assert max(most) == 1


def test_fp32_weights_unused_tensors_and_a_head_that_only_claims_a_tie(source, text, tmp_path):
    def edit(tensors):
        tensors |= {name: tensor.float() for name, tensor in tensors.items()}
        tensors["mtp.layers.1.self_attn.q_proj.weight"] = torch.ones(4, 32)

    folder = edit_tensors(
        copy(source("delta"), tmp_path, dtype="float32", tie_word_embeddings=True), edit
    )
    quantizing.quantize(str(folder), out := tmp_path / "out", text)
    config = json.loads((out / "config.json").read_text())
    assert (config["dtype"], config["tie_word_embeddings"]) == ("bfloat16", False)
    assert load_file(out / "model.safetensors")["mtp.layers.1.self_attn.q_proj.weight"].all()
    assert distance(logits(out), logits(source("delta"))) < 0.5


def test_a_tied_heads_other_scales_are_refused(source, text, tmp_path):
    quantizing.quantize(str(source("tied")), out := tmp_path / "model", text)
    edit_tensors(out, lambda tensors: tensors["lm_head.weight_scale"].mul_(2))
    with pytest.raises(vk.UnsupportedError, match=r"lm_head\.weight_scale"):
        vk.LLM(out)


def test_the_windows(source, tmp_path):
    prompts = quantizing.opened(source("tied")).prompts()
    ours = calibration_windows(prompts, None)
    assert {window[0] for window in ours} == {1} and max(map(len, ours)) == WINDOW
    measured = quality.TEXT.read_text("utf-8").split()
    said = " ".join(" ".join(map(byte_level_tokenizer().decode, ours)).split())
    assert "[assistant]" in said
    assert not any(" ".join(measured[i : i + 7]) in said for i in range(len(measured) - 7))
    (clean := tmp_path / "clean").write_bytes(b"a line\n" * 20_000)
    (saved := tmp_path / "saved").write_bytes(b"\xef\xbb\xbf" + b"a line\r\n" * 20_000)
    assert calibration_windows(prompts, saved) == calibration_windows(prompts, clean)
    assert len(calibration_windows(prompts, clean)) == MOST_WINDOWS


def test_nothing_is_overwritten(run, tmp_path, monkeypatch):
    (out := tmp_path / "out/model").parent.mkdir()
    out.write_text("mine")
    assert "never overwritten" in run(code=1).err and out.read_text() == "mine"
    out.unlink(), out.mkdir()
    finish = folders.Shards.finish
    with monkeypatch.context() as patch:  # another program writes there meanwhile
        patch.setattr(folders.Shards, "finish", lambda s: (finish(s), (out / "mine").touch()))
        assert "not empty" in run(code=1).err
    assert "never overwritten" in run(code=1).err
    assert [path.name for path in out.parent.rglob("*")] == ["model", "mine"]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_an_interruption_leaves_nothing(run, tmp_path, monkeypatch, stop):
    monkeypatch.setattr(folders, "_SHARD_BYTES", 100_000)
    monkeypatch.setattr(folders.Shards, "finish", lambda _: signal.raise_signal(stop))
    before = signal.signal(signal.SIGTERM, signal.SIG_DFL)
    run(code=130)
    assert signal.signal(signal.SIGTERM, before) == signal.SIG_DFL
    assert not os.listdir(tmp_path / "out")


def test_a_full_disk_leaves_nothing(run, source, tmp_path, monkeypatch):
    folder, limits = source("tied"), resource.getrlimit(resource.RLIMIT_FSIZE)
    finish = folders.Shards.finish

    def cramped(shards):
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
        try:
            finish(shards)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    monkeypatch.setattr(folders.Shards, "finish", cramped)
    assert "could not write" in run(folder, code=1).err
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert "has 1000 bytes" in (said := run(folder, code=1).err) and "Quantizing" not in said
    assert not os.listdir(tmp_path / "out")


def test_what_cannot_be_quantized_is_named(run, source, tiny, ready, tmp_path):
    def spoilt(name):
        folder = copy(source("moe"), tmp_path / name)
        return edit_tensors(folder, lambda tensors: tensors[name][0].fill_(torch.nan))

    (short := tmp_path / "short.txt").write_text("Too short.")
    (wide := tmp_path / "wide.txt").write_text("word " * 999, "utf-16")
    for arguments, words in [
        ([ready("awq")[0]], "is already quantized"),
        ([tiny("gpt_oss")], "not implemented for gpt_oss"),
        ([copy(source("tied"), tmp_path, without=["tokenizer*"])], "tokenizer"),
        ([spoilt("lm_head.weight")], "lm_head.weight has NaN"),
        ([spoilt("model.layers.0.input_layernorm.weight")], "NaN"),
        ([None, "--text", short], "short.txt has 10 tokens"),
        ([None, "--text", wide], "wide.txt is not UTF-8"),
        ([None, "--text", tmp_path / "absent.txt"], "absent.txt"),
    ]:
        assert words in run(*arguments, code=1).err
    assert not os.listdir(tmp_path / "out")
