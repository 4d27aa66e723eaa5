"""Ready-quantized checkpoints load as they are, and `quantization=` converts plain ones."""

import json
import re

import pytest
import torch
from quantized_checkpoints import (
    PROJECTIONS,
    awq,
    fp8,
    gptq,
    kernels,
    matrices,
    packed_bytes,
    write,
)
from ready_models import FP8, INT4, INT8, READY
from safetensors.torch import load_file, save_file
from tiny_models import TIERS, copy, edit_tensors, random_ids

import verikern as vk
from verikern.bench.quality import logits
from verikern.engine.checkpoint import files as checkpoint
from verikern.engine.loading import model
from verikern.engine.planning import report
from verikern.engine.planning.options import Options
from verikern.reference.formats.weight_formats import WeightFormat
from verikern.reference.ops.quantize import CONVERSIONS, quantize

TOKENS = random_ids(48)
Q = "model.layers.0.self_attn.q_proj"


def engine(folder, backend="reference", dtype="float32", **options):
    return vk.LLM(folder, backend=backend, dtype=dtype, max_model_len=64, **options)._engine


def assert_logits_near(ours, exact):
    """Rounding activations to int8 costs each of about nine products in a row 0.7% of its result,
    and to bf16 a quarter of that. The median leaves out tokens that it sends to other experts.
    """
    actual, expected = logits(ours, TOKENS), logits(exact, TOKENS)
    assert ((actual - expected).norm(dim=1) / expected.norm(dim=1)).median() < 0.04


def formats(plan):
    return report.as_data(plan)["weight_formats"]


@pytest.mark.parametrize("name", READY)
def test_a_ready_checkpoint_loads_as_it_is(ready, name, monkeypatch):
    quantized, decoded = ready(name)
    exact = engine(decoded)
    monkeypatch.setattr(checkpoint, "_SLAB_ELEMENTS", 20_000)
    monkeypatch.setattr(checkpoint, "_MAPPED_BYTES", 50_000)
    explained = model.Model(quantized, Options(dtype="bfloat16")).plan
    for backend in ("reference", TIERS[-1]):
        ours = engine(quantized, backend, "bfloat16")
        assert formats(ours.plan) == formats(explained) == READY[name][2]
        assert ours.plan.weight_bytes == explained.weight_bytes
        assert "quantize" not in {selection.spec.op for selection in ours.plan.selections}
        # A router is kept in bf16, and compressed-tensors decodes everything to it.
        rounded = name.startswith("ct-")
        for (key, held), wanted in zip(
            matrices(ours).items(), matrices(exact).values(), strict=True
        ):
            dtype = torch.bfloat16 if rounded or "router" in key else torch.float32
            assert torch.equal(held.to(dtype), wanted.to(dtype)), key
    assert_logits_near(ours, exact)
    assert not vk.notices()


@pytest.mark.parametrize("name", ["fp8-block", "mxfp4"])
def test_float_formats_give_the_decoded_models_logits_in_fp32(ready, name, monkeypatch):
    monkeypatch.setattr(WeightFormat, "quantizes_activations", False)
    actual, expected = (logits(engine(folder), TOKENS) for folder in ready(name))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("method", ["row", "tensor", "block"])
def test_fp8_scales_that_divide(plain, tmp_path, method):
    block = {"row": [1, 0], "tensor": None, "block": [128, 128]}[method]
    said = {
        "weight_scale_semantics": "inverse",
        "weight_scale_method": method,
        "weight_block_size": block if method == "block" else None,
    }

    def invert(tensors):
        for name in filter(lambda name: name.endswith("_scale_inv"), tensors):
            tensors[name] = 1 / (tensors[name].flatten() if method == "row" else tensors[name])

    quantized, decoded = write(plain("dense"), tmp_path, fp8(block, **said))
    ours = engine(edit_tensors(quantized, invert))
    torch.testing.assert_close(matrices(ours), matrices(engine(decoded)), atol=0, rtol=2**-21)


def test_awq_applies_its_stored_zero_points_though_zero_point_is_false(plain, tmp_path):
    quantized, decoded = write(plain("dense"), tmp_path, awq(128, zero_point=False))
    ours, exact = matrices(engine(quantized)), matrices(engine(decoded))
    torch.testing.assert_close(ours, exact, atol=0, rtol=0)


def test_a_side_file_says_what_config_json_leaves_out(plain, tmp_path):
    quantized, decoded = write(
        plain("dense"), tmp_path, gptq(32, False, checkpoint_format="gptq_v2")
    )
    side = json.loads((quantized / "config.json").read_text())["quantization_config"]
    folder = copy(quantized, tmp_path, quantization_config=side | {"checkpoint_format": None})
    (folder / "quantize_config.json").write_text(json.dumps(side))
    torch.testing.assert_close(matrices(engine(folder)), matrices(engine(decoded)), atol=0, rtol=0)


def test_the_files_settle_what_the_config_leaves_out(plain, tmp_path):
    def narrow(tensors):
        for name in tensors:
            if re.search(r"(q_proj|o_proj)\.weight_scale", name):
                tensors[name] = tensors[name].bfloat16()

    writer = fp8(names=r".*self_attn.*\.weight|lm_head\.weight", activation_scheme="static")
    quantized, _ = write(plain("dense"), tmp_path, writer)
    vocabulary, attention, mlp, *_ = engine(edit_tensors(quantized, narrow)).plan.blocks
    (qkv,), (out,) = attention.specs["qkv"], attention.specs["out"]
    assert (qkv.weights.scale_dtype, out.weights.scale_dtype) == (torch.float32, torch.bfloat16)
    assert mlp.specs["experts"][0].weights is None
    assert vocabulary.specs["head"][0].weights.name == "fp8"
    (notice,) = vk.notices()
    assert "static activation scales, which are not used" in notice


def test_q_k_and_v_may_each_have_a_format(plain, tmp_path):
    quantized, decoded = write(plain("biased"), tmp_path, fp8(names=r".*k_proj\.weight"))
    ours, exact = engine(quantized, TIERS[-1], "bfloat16"), engine(decoded)
    assert [spec.quantization for spec in ours.plan.blocks[1].specs["qkv"]] == [None, "fp8", None]
    torch.testing.assert_close(matrices(ours), matrices(exact), atol=0, rtol=0)
    assert_logits_near(ours, exact)


def test_a_quantized_head_beside_a_tied_embedding_is_used(plain, tmp_path):
    quantized, decoded = write(plain("dense"), tmp_path, gptq(32, True, r"lm_head\.weight"))
    ours = engine(copy(quantized, tmp_path, tie_word_embeddings=True))
    torch.testing.assert_close(matrices(ours), matrices(engine(decoded)), atol=0, rtol=0)


def test_quantization_may_only_name_what_is_stored(ready, plain):
    for name in ("awq", "int4"):
        assert formats(engine(ready("awq")[0], quantization=name).plan) == READY["awq"][2]
    assert formats(engine(ready("mxfp4")[0], quantization="mxfp4").plan) == ["mxfp4-g32"]
    with pytest.raises(ValueError, match=r"already quantized \(awq, int4\).* to int8"):
        vk.LLM(ready("awq")[0], quantization="int8")
    with pytest.raises(ValueError, match=r"'gptq', but config\.json has no such"):
        vk.LLM(plain("dense"), quantization="gptq")


def _ct(weights=INT4, format="pack-quantized", targets=("Linear",), **settings):
    groups = {"group_0": {"targets": list(targets), "weights": weights}}
    return {
        "quant_method": "compressed-tensors",
        "format": format,
        "config_groups": groups,
    } | settings


def _settings(method, /, **settings):
    return {"quant_method": method} | settings


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (_settings("bitsandbytes"), "(bitsandbytes) is not implemented; these are: compressed"),
        (_settings("modelopt", quant_algo="NVFP4"), "(modelopt)"),
        ({"bits": 4, "group_size": 64}, "(None)"),
        (_settings("mxfp4"), "(mxfp4) is not implemented for llama"),
        (_settings("gptq", bits=2), "bits=2"),
        (_settings("gptq", rotation="hadamard"), "rotation='hadamard'"),
        (_settings("gptq", adapter={"name": "lora", "rank": 8}), "adapter={'name': 'lora'"),
        (_settings("gptq", method="qqq"), "method='qqq'"),
        (_settings("gptq", format="gptq_p"), "format='gptq_p'"),
        (_settings("gptq", dynamic={"+:.*mlp": {"bits": 3}}), "bits=3"),
        (_settings("gptq", checkpoint_format="marlin"), "checkpoint_format='marlin'"),
        (_settings("gptq", pack_dtype="int16"), "pack_dtype='int16'"),
        (_settings("gptq", group_size=16), "a scale for every 16 weights"),
        (_settings("awq", version="GEMV"), "version='gemv'"),
        (_settings("awq", desc_act=True), "desc_act=True"),
        (_settings("awq", backend="llm-awq"), "llm-awq"),
        (_settings("fp8", fmt="e5m2"), "fmt='e5m2'"),
        (_settings("fp8", format="float8_e4m3fnuz"), "format='float8_e4m3fnuz'"),
        (_settings("fp8", weight_scale_semantics="log"), "weight_scale_semantics='log'"),
        (_settings("fp8", weight_block_size=[64, 64]), "a scale for every 64 weights"),
        (_ct(INT4 | {"type": "float"}, "nvfp4-pack-quantized"), "nvfp4-pack-quantized"),
        (_ct(FP8), "float8 weights in the format pack-quantized"),
        (_ct(kv_cache_scheme={"symmetric": False}), "kv_cache_scheme.symmetric=False"),
        (_ct(format="marlin-24"), "marlin-24"),
        (_ct(format="dense"), "format dense"),
        (_ct(INT4 | {"actorder": "random"}), "actorder='random'"),
        (_ct(INT4 | {"strategy": "tensor_group"}), "strategy='tensor_group'"),
        (_ct(INT8 | {"symmetric": False}, "int-quantized"), "asymmetric int8"),
        (_ct(sparsity_config={"format": "sparse-24-bitmask"}), "sparsity_config (sparse-24"),
        (_ct(transform_config={"config_groups": {"R1": {}}}), "transform_config"),
        (_ct(config_groups={"W4A16": ["Linear"]}), "preset W4A16"),
    ],
)
def test_a_variant_is_refused_from_the_config_alone(plain, tmp_path, settings, message):
    folder = copy(plain("dense"), tmp_path, without=["model.*"], quantization_config=settings)
    with pytest.raises(vk.UnsupportedError, match=re.escape(message)):
        vk.LLM(folder)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (_settings("awq", group_size=0), "group_size must be"),
        (_settings("awq", modules_to_not_convert="gate"), "must be a list of strings"),
        (_settings("fp8", weight_block_size=[128]), "weight_block_size must be"),
        (_ct(targets=["re:("]), "is not a regular expression"),
        (_ct(FP8 | {"strategy": "block"}, "float-quantized"), ".block_structure' is missing"),
        (_settings("gptq", sym="false"), "sym must be true or false"),
        (_settings("gptq", format="gptq_v2", checkpoint_format="gptq"), "but format is 'gptq_v2'"),
        (_ct(config_groups=[1]), "quantization_config (compressed-tensors)"),
    ],
)
def test_a_wrong_quantization_config(plain, tmp_path, settings, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        vk.LLM(copy(plain("dense"), tmp_path, without=["model.*"], quantization_config=settings))


def _changed(folder, tmp_path, name, change):
    def edit(tensors):
        if (changed := change(tensors.pop(name))) is not None:
            tensors[name] = changed.contiguous()

    return edit_tensors(copy(folder, tmp_path), edit)


@pytest.mark.parametrize(
    ("name", "part", "change", "kind"),
    [
        ("fp8-block", "weight_scale_inv", lambda t: None, ValueError),
        ("fp8-block", "weight_scale_inv", lambda t: t[:, :1], ValueError),
        ("fp8-block", "weight_scale_inv", torch.Tensor.byte, vk.UnsupportedError),
        ("fp8-block", "weight", torch.Tensor.bfloat16, vk.UnsupportedError),
        ("awq", "scales", lambda t: None, ValueError),
        ("awq", "scales", lambda t: t.T, ValueError),
        ("awq", "qzeros", lambda t: None, ValueError),
        ("awq", "qweight", lambda t: t.view(32, -1), ValueError),
        ("ct-w4a16-zp", "weight_shape", lambda t: t - 1, ValueError),
        ("gptq-v1", "g_idx", lambda t: t.flip(0), ValueError),
        ("gptq-act-order", "g_idx", lambda t: None, ValueError),
    ],
)
def test_a_wrong_part_is_named_before_loading(
    ready, tmp_path, monkeypatch, name, part, change, kind
):
    monkeypatch.setattr(model, "load_decoder", lambda *_: pytest.fail("the weights were loaded"))
    with pytest.raises(kind, match=re.escape(f"tensor {Q}.{part}")):
        vk.LLM(_changed(ready(name)[0], tmp_path, f"{Q}.{part}", change))


@pytest.mark.parametrize(
    ("name", "part", "change", "message"),
    [
        ("awq", "scales", lambda t: t / 0, "qweight: scales has NaN"),
        ("fp8-block", "weight", lambda t: torch.full_like(t, torch.nan), "weight: codes has NaN"),
        ("ct-w4a8", "weight", lambda t: t * 2, "weight: codes has values outside -8 to 7"),
        ("gptq-rows", "qzeros", lambda t: t + 1, "qzeros has zero points other than 8"),
    ],
)
def test_a_wrong_value_is_named(ready, tmp_path, name, part, change, message):
    with pytest.raises(ValueError, match=re.escape(f"{Q}.{message}")):
        vk.LLM(_changed(ready(name)[0], tmp_path, f"{Q}.{part}", change))


def converter(quantization):
    """The reference's conversion, tensor by tensor, as a writer of the decoded model."""

    def is_routed(name, tensor):
        return tensor.ndim == 3 or ".experts." in name

    def decoded(name, tensor, mixture):
        if name.endswith("_proj"):  # gpt-oss's, which are transposed
            return decoded(f"{name}.weight", tensor.mT, mixture).mT
        if not re.fullmatch(rf"{PROJECTIONS}|.*(_linear|lm_head)\.weight", name):
            return tensor
        spared = not is_routed(name, tensor) if mixture else re.search(r"\.[kv]_proj", name)
        wide = name == "lm_head.weight" or (spared and quantization.endswith("4"))
        format = "int8" if wide else quantization
        return quantize(tensor.flatten(0, -2), format).dequantize().reshape(tensor.shape)

    def written(tensors):
        mixture = any(is_routed(*one) for one in tensors.items())
        return None, {}, {name: decoded(name, t, mixture) for name, t in tensors.items()}

    return written


@pytest.mark.parametrize("quantization", CONVERSIONS)
@pytest.mark.parametrize(
    "name", ["biased", "gpt_oss", pytest.param("qwen", marks=pytest.mark.slow)]
)
def test_conversion_while_loading(plain, tmp_path, name, quantization):
    exact = engine(write(plain(name), tmp_path, converter(quantization))[1])
    ours = engine(plain(name), TIERS[-1], "bfloat16", quantization=quantization)
    assert set(formats(ours.plan)) == {CONVERSIONS[quantization].name, "int8-g128"}
    torch.testing.assert_close(matrices(ours), matrices(exact), atol=0, rtol=0)
    assert_logits_near(ours, exact)


def held_bytes(decoder):
    return sum(packed_bytes(kernel) for _, kernel in kernels(decoder))


@pytest.mark.parametrize("quantization", CONVERSIONS)
def test_the_plan_counts_what_the_kernels_hold_and_a_tied_table_once(plain, quantization):
    ours = engine(plain("granite"), "portable", "bfloat16", quantization=quantization)
    vocabulary = ours.decoder.vocabulary
    assert "table" not in ours.decoder.blocks[0].parts
    # Panels have 32 rows, which the head and the routers do not fill; norms are not in panels.
    head = -vocabulary.size % 32 * CONVERSIONS["int8"].row_bytes(vocabulary.hidden)
    routers, norms = (rows * vocabulary.hidden * 2 for rows in (2 * (32 - 5), 5))
    assert held_bytes(ours.decoder) == ours.plan.weight_bytes + head + routers - norms
    table = matrices(engine(plain("granite")))["0 head"].bfloat16()
    assert torch.equal(matrices(ours)["0 head"], quantize(table, "int8").dequantize())


@pytest.mark.parametrize(
    "name", [f"{Q}.weight", "model.layers.1.mlp.experts.down_proj", "lm_head.weight"]
)
def test_a_nan_weight_is_named_and_not_converted(plain, tmp_path, name):
    folder = _changed(plain("gpt_oss"), tmp_path, name, lambda t: t.where(t < t.max(), torch.nan))
    with pytest.raises(ValueError, match=re.escape(f"tensor {name} has NaN")):
        vk.LLM(folder, quantization="int4")


def test_a_quantized_cache_with_sinks_is_calibrated_without_a_shift(plain):
    ours = engine(plain("gpt_oss"), kv_cache_dtype="fp8", kv_cache_dtype_skip_layers=[])
    for _, parts in ours.decoder.blocks[1::2]:
        shift, gain = parts["affine"]
        assert not shift.any() and (gain != 1).any()


def test_a_config_that_only_claims_to_be_quantized_is_named(tiny, tmp_path):
    claim = {"quant_method": "awq", "bits": 4}
    vk.LLM(copy(tiny("dense"), tmp_path, quantization_config=claim), quantization="int4")
    assert any("no quantized tensors, and runs unquantized" in n for n in vk.notices())


@pytest.mark.parametrize("name", ["awq", "ct-w4a16-zp", "mxfp4"])
def test_packed_tensors_without_a_quantization_config_are_named(ready, tmp_path, name):
    with pytest.raises(ValueError, match=r"tensor model.* is quantized, but config\.json has no"):
        vk.LLM(copy(ready(name)[0], tmp_path, quantization_config=None))


def test_act_order_is_refused_where_it_cannot_hold(ready, tmp_path):
    folder = copy(ready("gptq-act-order")[0], tmp_path)
    with pytest.raises(vk.UnsupportedError, match="has act-order, and cannot be cut by columns"):
        vk.LLM(folder, tensor_parallel_size=2)
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.0.self_attn.q_proj.g_idx"].zero_()
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(ValueError, match=r"q_proj\.g_idx does not put 64 columns in each group"):
        vk.LLM(folder)


def test_experts_of_one_layer_in_different_formats_are_refused(plain, tmp_path):
    settings = _ct(ignore=[r"re:.*experts\.1\."])
    folder = copy(plain("qwen"), tmp_path, without=["model.*"], quantization_config=settings)
    with pytest.raises(vk.UnsupportedError, match="different formats for different experts"):
        vk.LLM(folder)
