"""What Triton's compiler makes of the attention kernels, for GPUs that need not be here."""

import re
from itertools import cycle

import pytest
import torch
from triton_compile import MATRIX_INSTRUCTIONS, SHARED_MEMORY, TARGETS, Variant, usage
from triton_launches import launches

from verikern.accelerated.triton.attention.shape import ROTATED, shape_for
from verikern.conformance.records.attention import AttentionCase
from verikern.conformance.records.head_linear import HeadLinearCase
from verikern.conformance.records.latent_attention import LatentCase
from verikern.conformance.records.shared.layouts import latents
from verikern.reference.formats.kv_formats import KV_FORMATS
from verikern.reference.formats.kv_layout import KvLayout

PACKAGE = "verikern.accelerated.triton"
FUSED = {"enable_fp_fusion": True}


def variants(layout, target):
    decode, prefill = (
        shape_for(layout, 4 * layout.kv_heads, even_pages=True, decode=d) for d in (True, False)
    )
    half = "*bf16:16" if layout.dtype == torch.bfloat16 else "*fp16:16"
    ints, floats, stride, sizes = "*i32:16", "*fp32:16", "i32:16", ["i32"] * 4
    rotated = decode.key_kind == ROTATED
    kernels, softmax = f"{PACKAGE}.attention.kernels", f"{PACKAGE}.attention.softmax"
    batch = (
        f"{kernels}:Batch",
        [floats if rotated else half, stride, half, stride, ints, ints, ints],
    )
    cache = f"{softmax}:Cache", ["*u8:16", stride, "i32", "fp32", "i32"]
    output = f"{softmax}:Output", [half, stride, floats, "fp32"]
    partials = f"{kernels}:Partials", [ints, floats, floats, floats]
    amd = target == "gfx942"
    each = [
        ("decode", [batch, cache, output, partials, *sizes, decode], decode.options(amd=amd)),
        ("prefill", [batch, cache, output, *sizes, prefill], prefill.options(amd=amd)),
        ("merge", [output, partials, "i32", decode], FUSED),
    ]
    if rotated:
        each.append(("rotate", [half, stride, floats, floats, "i32", decode], FUSED))
    return [Variant(f"{kernels}:{name}", *rest) for name, *rest in each]


def each_format_and_target():
    """The whole matrix would take many minutes."""
    yield from ((target, "auto", torch.bfloat16, 128) for target in TARGETS)
    others = [name for name in KV_FORMATS if name != "auto"]
    dtypes, sizes = cycle([torch.bfloat16, torch.float16]), cycle([128, 128, 64, 128])
    yield from zip(cycle(TARGETS), others, dtypes, sizes)


@pytest.mark.slow
@pytest.mark.parametrize(("target", "name", "dtype", "head_dim"), list(each_format_and_target()))
def test_it_compiles_to_matrix_instructions_without_spills(target, name, dtype, head_dim):
    pytest.importorskip("triton")
    used = usage(variants(KvLayout(16, 8, head_dim, dtype, KV_FORMATS[name]), target), target)
    assert [each.scratch for each in used] == [0] * len(used)
    assert max(each.shared for each in used) <= SHARED_MEMORY[target]
    for each in used[:2]:
        assert any(re.match(MATRIX_INSTRUCTIONS[target], i) for i in each.instructions)
        if target != "gfx942" and "3bit" not in name:  # 3-bit values are read three bytes a word
            assert not {"ld.global.b8", "ld.global.u8"} & set(each.instructions)


@pytest.mark.slow
def test_a_real_call_compiles_every_kernel():
    pytest.importorskip("triton")
    layout = KvLayout(16, 1, 64, torch.bfloat16, KV_FORMATS["turboquant_4bit_nc"])
    found = launches([("attention", AttentionCase(layout, (900, 9), (1, 4)))], ["sm_90"])["sm_90"]
    assert [name for name, _ in found] == ["rotate", "prefill", "decode", "merge"]


@pytest.mark.slow
def test_latent_attention_and_its_projections_compile():
    pytest.importorskip("triton")
    bf16, _, _, fp8, *_ = latents(32, 512, 64)
    calls = [("latent_attention", LatentCase(one, (900, 9), (1, 4), 20)) for one in (bf16, fp8)]
    calls.append(("head_linear", HeadLinearCase(torch.bfloat16, 1, 20, 512, 192)))
    for target, found in launches(calls).items():
        assert [name for name, _ in found] == ["prefill", "decode", "merge"] * 2 + ["linear"]
        assert max(used.shared for _, used in found) <= SHARED_MEMORY[target], target
        assert [(name, used.scratch) for name, used in found if used.scratch] == [], target
