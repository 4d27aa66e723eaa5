"""`use_experts` on tiny random transformers models, which are their own oracle."""

import copy

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import verikern as vk
from verikern import use_experts
from verikern.integrations import transformers as integration

TOKENS = torch.arange(24).view(2, 12)
SIZES = {
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,
}
# Every token takes every expert, so that rounding cannot change the routing.
ROUTED = {"num_local_experts": 3, "num_experts_per_tok": 3}


def tiny(model_type="granitemoe", dtype=torch.bfloat16, **settings):
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **SIZES | ROUTED | settings)
    model = AutoModelForCausalLM.from_config(config, dtype=dtype, experts_implementation="eager")
    for name, parameter in model.named_parameters():
        if name.endswith("proj_bias"):
            parameter.data.normal_()
    return model.eval()


def distance(a, b):
    return float((a.float() - b.float()).norm() / b.float().norm())


@torch.no_grad()
@pytest.mark.parametrize("model_type", ["granitemoe", "mixtral", "gpt_oss"])
def test_the_logits_are_the_models_own(model_type):
    model = tiny(model_type, torch.float16)
    expected = model(TOKENS).logits
    assert len(use_experts(model)) == 2
    assert 0 < distance(model(TOKENS).logits, expected) < 0.01
    assert vk.notices() == []
    model.set_experts_implementation("eager")
    assert torch.equal(model(TOKENS).logits, expected)


@torch.no_grad()
def test_quantization_reaches_the_experts():
    model = tiny(dtype=torch.float16)
    expected, distances = model(TOKENS).logits, []
    for quantization in (None, "int8", "int4"):
        use_experts(model, quantization=quantization)
        distances.append(distance(model(TOKENS).logits, expected))
    assert 0 < 2 * distances[0] < distances[1] < distances[2] / 2 < 0.25


def test_a_clamp_is_found_though_the_weights_never_reach_it():
    model = tiny()
    for layer in model.model.layers:
        experts = layer.block_sparse_moe.experts
        experts.swiglu_limit = 900.0
        experts._apply_gate = lambda x: vk.ClampedSwiGLU(900, 1, 0)(*x.chunk(2, -1))
    use_experts(model)
    assert experts._verikern_experts.layer._kernel.spec.activation == vk.ClampedSwiGLU(900, 1, 0)


def doubled(experts):
    experts.act_fn.register_forward_hook(lambda module, x, y: y * (2 if y.shape[-1] > 1 else 1))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda m: setattr(m, "act_fn", torch.nn.GELU()), "neither SiLU nor a clamped SwiGLU"),
        (lambda m: setattr(m, "has_gate", False), "no gate"),
        (lambda m: setattr(m, "norm", torch.nn.LayerNorm(4)), "the parameter norm.weight"),
        (lambda m: m.to(torch.float8_e4m3fn), "quantized"),
        (lambda m: m.share_memory(), "other processes can write"),
        (doubled, "does more than"),
    ],
)
def test_another_kind_of_expert_is_declined_and_nothing_changes(change, reason):
    model = tiny()
    change(model.model.layers[1].block_sparse_moe.experts)
    with pytest.raises(vk.UnsupportedError, match=f"layers.1.*{reason}"):
        use_experts(model)
    assert model.config._experts_implementation == "eager"
    assert not any(hasattr(module, "_verikern_experts") for module in model.modules())


def test_a_model_with_no_experts_is_refused():
    dense = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **SIZES))
    with pytest.raises(vk.UnsupportedError, match="LlamaForCausalLM has no experts"):
        use_experts(dense)
    with pytest.raises(ValueError, match="not str"):
        use_experts("a/name")


def compiled(model):
    torch.compiler.reset()
    return torch.compile(model, fullgraph=True, backend="aot_eager")


RUNS = [lambda model: model, pytest.param(compiled, marks=pytest.mark.slow)]


@pytest.mark.parametrize("run", RUNS)
def test_a_backward_pass_raises(run):
    model = tiny()
    use_experts(model)
    logits = run(model)(TOKENS, use_cache=False).logits
    with pytest.raises(vk.UnsupportedError, match="no gradient"):
        logits.sum().backward()


def last_experts(model):
    return model.model.layers[1].block_sparse_moe.experts


def anew(model):
    """The logits of a model that is given these weights before its experts are packed."""
    other = tiny(dtype=model.dtype)
    other.load_state_dict(model.state_dict())
    use_experts(other)
    return other(TOKENS).logits


CHANGES = {
    "a row through .data": lambda model, _: last_experts(model).down_proj.data[2, 17].add_(1),
    "one value": lambda model, _: last_experts(model).gate_up_proj.data[1, 5, 63].fill_(9),
    "an older alias": lambda _, alias: alias[1, 9:11].zero_(),
    "new data": lambda model, alias: setattr(last_experts(model).down_proj, "data", alias * 2),
    "a new parameter": lambda model, alias: setattr(
        last_experts(model), "down_proj", torch.nn.Parameter(alias * 2)
    ),
    "another dtype": lambda model, _: model.half(),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("change", CHANGES)
def test_changed_weights_are_used(change, mode):
    with mode():
        model = tiny()
        alias = last_experts(model).down_proj.data
        use_experts(model)
        before = model(TOKENS).logits
        CHANGES[change](model, alias)
        expected = model(TOKENS).logits
        assert not torch.equal(before, expected)
        use_experts(model)
        assert torch.equal(model(TOKENS).logits, expected)


@pytest.mark.parametrize("run", RUNS)
def test_a_layer_is_packed_again_only_after_a_change(run, monkeypatch):
    model, packed = tiny(), []
    model.model.layers[0].block_sparse_moe.experts.down_proj = last_experts(model).down_proj
    use_experts(model)
    forward = run(model)
    forward(TOKENS, use_cache=False)
    monkeypatch.setattr(integration, "Experts", lambda **w: packed.append(1) or vk.Experts(**w))
    last_experts(model).down_proj.data[2, 17] += 1
    for _ in range(3):
        logits = forward(TOKENS, use_cache=False).logits
    assert len(packed) == 2  # the two layers that share the weight, once each
    assert torch.equal(logits, anew(model))


@torch.no_grad()
def test_a_loaded_model_is_followed_and_can_be_saved_and_copied(tmp_path):
    tiny().save_pretrained(tmp_path / "first")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "first")
    use_experts(model)
    last_experts(model).down_proj.data[2, 17] += 1
    model.save_pretrained(tmp_path / "second")
    expected = anew(AutoModelForCausalLM.from_pretrained(tmp_path / "second"))
    twin = copy.deepcopy(model)
    last_experts(twin).down_proj.data[0, 3] += 1
    assert torch.equal(model(TOKENS).logits, expected)
    assert torch.equal(twin(TOKENS).logits, anew(twin))


@torch.no_grad()
@pytest.mark.parametrize("share", [torch.Tensor.numpy, torch.Tensor.share_memory_])
def test_weights_that_others_can_write_unseen_are_refused(share):
    model = tiny(dtype=torch.float16)
    use_experts(model)
    expected = model(TOKENS).logits
    share(last_experts(model).down_proj.data)
    with pytest.raises(ValueError, match=r"layers\.1.*call use_experts again"):
        model(TOKENS)
    use_experts(model := model if share is torch.Tensor.numpy else copy.deepcopy(model))
    assert torch.equal(model(TOKENS).logits, expected)


@pytest.mark.slow
@torch.no_grad()
def test_the_model_compiles_whole():
    model = tiny()
    use_experts(model, quantization="int8")
    runs = compiled(model), model
    assert torch.equal(*(run(TOKENS, use_cache=False).logits for run in runs))
