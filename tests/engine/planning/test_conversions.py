"""Which matrices `quantization=` gives which format, as `explain` shows it."""

import pytest

from verikern.engine.loading.model import Model
from verikern.engine.planning import report
from verikern.engine.planning.options import Options


def plan(folder, quantization=None):
    return Model(folder, Options(quantization=quantization)).plan


def modules(folder, quantization):
    """The last parts of their names, by format."""
    return {
        one["format"].partition("-")[0]: {name.rpartition(".")[2] for name in one["modules"]}
        for one in report.as_data(plan(folder, quantization))["weights"]
    }


@pytest.mark.parametrize("asked", ["int4", "mxfp4"])
def test_at_4_bits_the_sensitive_matrices_get_8(tiny, asked):
    assert modules(tiny("dense"), asked) == {
        asked: {"q_proj", "o_proj", "gate_proj", "up_proj", "down_proj"},
        "int8": {"k_proj", "v_proj", "lm_head"},
        "bfloat16": {"embed_tokens"},
    }
    assert modules(tiny("moe"), asked) == {
        asked: {"w1", "w2", "w3"},
        "int8": {"q_proj", "k_proj", "v_proj", "o_proj", "lm_head"},
        "bfloat16": {"embed_tokens", "gate"},
    }


@pytest.mark.parametrize("kind", ["delta_moe", "latent", "shared", "ungated"])
def test_in_a_mixture_only_routed_experts_get_4(tiny, kind):
    matrices = report.as_data(plan(tiny(kind), "int4"))["weights"]
    (narrow,) = (one["modules"] for one in matrices if one["format"] == "int4-g32")
    assert all(".experts." in name for name in narrow)


def test_fp8_is_for_all_but_the_head(tiny):
    assert modules(tiny("moe"), "fp8")["int8"] == {"lm_head"}


def test_explain_lists_them_with_their_sizes(tiny):
    nbytes = 2 * 5 * (2 * 72 * (48 + 6) + 96 * (36 + 6))  # layers, experts, rows, codes and scales
    line = f"  int4-g32, {nbytes / 1024:.2f} KiB: block_sparse_moe.experts.*.w1, "
    assert f"Weights:\n{line}" in report.as_text(plan(tiny("moe"), "int4"))
    assert "Weights:" not in report.as_text(plan(tiny("moe")))


def test_a_latent_caches_calls_are_in_words(tiny):
    calls = {op["op"]: op["call"] for op in report.as_data(plan(tiny("latent")))["ops"]}
    for op in ("latent_write", "latent_attention"):
        assert calls[op] == "block_size=32 rank=40 rope_dim=12 dtype=bfloat16 format=auto"
