"""`verikern bench` on a tiny model, and the counts behind its ceilings. No speed is asserted."""

import codecs
import json
import random
from itertools import count
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from tiny_models import VOCAB, copy

import verikern as vk
from verikern.bench import ceilings, moe, quality, speed
from verikern.cli.main import main
from verikern.engine.loading.model import Model
from verikern.engine.planning.options import Options


@pytest.fixture
def bench(capsys, monkeypatch):
    monkeypatch.setattr(ceilings, "_STREAM_BYTES", 1 << 20)
    monkeypatch.setattr(ceilings, "_ROUNDS", 1000)

    def run(folder, *arguments):
        capsys.readouterr()
        assert main(["bench", *map(str, arguments), "--json", "--model", str(folder)]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def test_speed_reports_each_workload_beside_its_ceiling(bench, tiny, tmp_path):
    result = bench(copy(tiny("moe"), tmp_path, max_position_embeddings=4200), "--repeats", 2)
    assert [row["workload"] for row in result["workloads"]] == [w.name for w in speed.WORKLOADS]
    for row in result["workloads"]:
        assert len(row["runs"]) == 2
        assert row["tokens_per_second"] == pytest.approx(sum(row["runs"]) / 2)
        assert f"{row['tokens_per_second']:.1f}{row['ceiling']:>10.1f}" in speed.format(result)


def test_speed_measures_the_machine_again_for_each_workload(tiny, monkeypatch):
    bandwidths, buffers = iter([2e6, 1e6]), []

    def peak_rates(plan, stream_bytes, rounds, tries, buffer):
        buffers.append(buffer(4096))
        return next(bandwidths), 1e15

    monkeypatch.setattr(ceilings.peak, "peak_rates", peak_rates)
    result = speed.run(str(tiny("dense")), Options(), 1, [speed.Workload("decode", 1, 4, 2)] * 2)
    fast, slow = result["workloads"]
    assert (fast["bytes_per_second"], slow["bytes_per_second"]) == (2e6, 1e6)
    assert fast["ceiling"] == pytest.approx(2 * slow["ceiling"])
    assert result["bytes_per_second"] == 2e6
    assert buffers[0] is buffers[1]


def test_the_flop_ceiling_counts_each_format_of_a_mixed_mlp(ready, monkeypatch):
    def work(tier, data, rounds, weights=None):
        return {"int4": 6.0, "int8": 3.0}[weights.code.name] if weights else 1.0

    plan = Model(ready("ct-mixed-mlp")[0], Options(dtype="bfloat16")).plan
    monkeypatch.setattr(ceilings.peak, "stream_and_multiply", work)
    monkeypatch.setattr(ceilings.peak, "time", SimpleNamespace(perf_counter=count().__next__))
    _, flops = ceilings.peak.peak_rates(plan, 4096, 1, 1)
    assert flops == pytest.approx(3 / (1 / 6 + 1 / 3 + 1))  # the down is unquantized


def test_speed_leaves_out_what_does_not_fit(bench, tiny):
    result = bench(tiny("dense"), "--repeats", 1, "--max-num-seqs", 2, "--backend", "reference")
    assert [len(row["runs"]) for row in result["workloads"]] == [0, 1, 0, 0]
    assert result["bytes_per_second"] is None
    assert speed.format(result).count("does not fit") == 3


def test_quality_falls_with_the_bits(bench, tiny, tmp_path):
    text = tmp_path / "text.txt"
    prose = quality.TEXT.read_text(encoding="utf-8")[:1200]
    text.write_bytes(codecs.BOM_UTF8 + prose.replace("\n", "\r\n").encode())
    flags = "quality", "--text", text, "--kv-cache-dtype-skip-layers", "--kv-cache-dtype"
    auto, fp8, three = (
        bench(tiny("dense"), *flags, f) for f in ("auto", "fp8", "turboquant_3bit_nc")
    )
    assert (auto["tokens"], auto["top1_agreement"]) == (512, 1)
    assert 0 == auto["kl"] < fp8["kl"] < three["kl"]
    assert three["baseline_perplexity"] == auto["perplexity"]
    assert f"{three['kl']:.4f} nats" in quality.format(three)


def test_quality_names_a_text_that_is_not_utf8(tiny, tmp_path):
    text = tmp_path / "wide.txt"
    text.write_text("word " * 600, encoding="utf-16")
    with pytest.raises(ValueError, match=r"wide\.txt is not UTF-8"):
        quality.run(str(tiny("dense")), Options(), text)


def test_quality_of_weights_falls_with_the_bits(tiny, tmp_path):
    text = tmp_path / "text.txt"
    text.write_text(quality.TEXT.read_text(encoding="utf-8")[:600], encoding="utf-8")
    results = [
        quality.run(str(tiny("dense")), Options(quantization=name), text)
        for name in (None, "int8", "fp8", "int4")
    ]
    assert 0 == results[0]["kl"] < results[1]["kl"] < results[2]["kl"] < results[3]["kl"]
    assert "int4-g32 and int8-g128 weights" in quality.format(results[3])


def test_moe_counts_the_bytes_of_each_format(monkeypatch, capsys):
    monkeypatch.setattr(moe, "LAYERS", {"small": (moe.ExpertsSpec(2, 128, 128, torch.bfloat16), 2)})
    assert main(["bench", "moe", "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)
    bits = {row["weights"]: 8 * row["bytes"] / (2 * 3 * 128 * 128) for row in rows}
    assert bits == {"bfloat16": 16, "int8": 8.125, "fp8": 8.125, "mxfp4": 4.25, "int4": 4.5}
    assert len(moe.format(rows).splitlines()) == 1 + 5 * len(moe.CALLS)
    assert {row["weights"] for row in moe.run(Options(quantization="fp8"))} == {"fp8"}


def test_a_flag_that_is_not_read_is_warned_of(monkeypatch):
    monkeypatch.setattr(moe, "LAYERS", {"small": (moe.ExpertsSpec(2, 128, 128, torch.bfloat16), 2)})
    assert main(["bench", "moe", "--quantization=int8", "--repeats=1", "--max-num-seqs=2"]) == 0
    assert vk.notices() == [
        f"--{flag} has no effect on `bench moe`." for flag in ("repeats", "max-num-seqs")
    ]


def test_moe_on_a_gpu_has_a_target_for_decoding(monkeypatch):
    monkeypatch.setattr(moe, "LAYERS", {"small": (moe.ExpertsSpec(2, 128, 128, torch.bfloat16), 2)})
    monkeypatch.setattr(moe, "_on_gpu", lambda device: True)
    monkeypatch.setattr(moe, "copy_bandwidth", lambda *_: 1e9)
    monkeypatch.setattr(moe, "_COPIED_BYTES", 1)
    monkeypatch.setattr(moe, "seconds_each", lambda calls, *_: 1e-4 if len(calls) > 5 else 2e-4)
    rows = moe.run(Options(quantization="int8"))  # 99,840 bytes a call
    assert [row["target"] for row in rows] == [0.7, 0.7, None]
    ends = [line.split()[7:] for line in moe.format(rows).splitlines()[2:]]
    assert ends == [["100%", "meets", "70%"], ["50%", "misses", "70%"], ["50%"]]


@pytest.mark.parametrize(
    ("kind", "seqs", "tokens", "context"),
    [
        ("dense", 1, 64, 64),
        ("moe", 1, 1, 100),
        ("moe", 3, 1, 100),
        ("hybrid", 2, 1, 100),
        ("hybrid", 1, 100, 100),
        ("hybrid", 1, 20, 100),
    ],
)
def test_step_cost_against_a_count_from_the_checkpoint(tiny, kind, seqs, tokens, context):
    config = json.loads((tiny(kind) / "config.json").read_text())
    tensors = load_file(tiny(kind) / "model.safetensors")
    matrices = {name: t.numel() for name, t in tensors.items() if t.ndim == 2}
    table = VOCAB * config["hidden_size"]
    experts = sum(size for name, size in matrices.items() if ".experts." in name)
    shared = sum(matrices.values()) - 2 * table - experts
    rng, draws = random.Random(0), 4000
    routes = (
        {e for _ in range(seqs * tokens) for e in rng.sample(range(5), 2)} for _ in range(draws)
    )
    touched = sum(map(len, routes)) / draws / 5 if experts else 0
    multiplies = seqs * (table + tokens * (shared + experts * 2 / 5))
    elements = table + shared + experts * touched
    distance = torch.arange(context - tokens, context)[:, None] - torch.arange(context)
    for layer in range(config["num_hidden_layers"]):
        slides = "layer_types" in config and config["layer_types"][layer] == "sliding_attention"
        sees = (distance >= 0) & (distance < (config["sliding_window"] if slides else context))
        q, k = (len(tensors[f"model.layers.{layer}.self_attn.{p}_proj.weight"]) for p in "qk")
        multiplies += seqs * 2 * q * sees.sum().item()
        elements += seqs * 2 * k * sees.any(0).sum().item()
    flops, nbytes = ceilings.step_cost(Model(tiny(kind), Options()).plan, seqs, tokens, context)
    assert flops == pytest.approx(2 * multiplies)
    assert nbytes == pytest.approx(2 * elements, rel=0.01 if experts else 1e-9)  # sampled routes
