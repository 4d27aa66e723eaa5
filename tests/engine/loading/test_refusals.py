"""A mistake gets a short message that names its cause, before the slow work."""

import json
import re

import huggingface_hub as hub
import pytest
import torch
from huggingface_hub import errors
from tiny_models import VOCAB, assert_idle, build, copy, edit_tensors, generate, random_ids

import verikern as vk
from verikern.engine.loading import model, release
from verikern.engine.planning import placement
from verikern.engine.planning.options import Options

NORM = "model.norm.weight"


@pytest.fixture
def refused(monkeypatch):
    monkeypatch.setattr(model, "load_decoder", lambda *_: pytest.fail("the weights were loaded"))

    def check(kind, message, folder, **options):
        with pytest.raises(kind, match=re.escape(message)) as caught:
            vk.LLM(folder, **options)
        assert len(str(caught.value).replace(str(folder), "")) < 400

    return check


@pytest.fixture(scope="module")
def llm(tiny):
    return vk.LLM(tiny("dense"), max_model_len=64)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel"),
        ({"model_type": "novel", "architectures": None}, "nemotron_h, olmoe"),
        ({"architectures": ["MixtralForSequenceClassification"]}, "ForSequenceClassification"),
        ({"hidden_act": "gelu"}, "hidden_act 'gelu'"),
        ({"is_causal": False}, "is_causal"),
        ({"final_logit_softcapping": 30.0}, "final_logit_softcapping=30.0"),
        ({"rope_interleaved": True}, "rope_interleaved=True"),
        ({"residual_multiplier": 0.2}, "residual_multiplier=0.2"),
        ({"transformers_weights": "tuned.safetensors"}, "transformers_weights"),
        ({"auto_map": {"AutoModelForCausalLM": "bit.BitnetForCausalLM"}}, "BitnetForCausalLM"),
        ({"rope_scaling": {"type": "dynamic", "factor": 1.0, "alpha": 1e3}}, ".alpha=1000.0"),
        ({"rope_scaling": {"factor": 2.0}}, "rope_parameters.factor=2.0"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantization_config (hqq)"),
        ({"rope_parameters": {"rope_type": "novel", "rope_theta": 1e4}}, "RoPE scaling 'novel'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"layer_types": ["linear_attention"] * 2}, "'linear_attention'"),
    ],
)
def test_what_is_not_implemented(tiny, tmp_path, refused, config, message):
    refused(
        vk.UnsupportedError, message, copy(tiny("moe"), tmp_path, without=["model.*"], **config)
    )


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": None}, "no model_type"),
        ({"num_hidden_layers": 0}, "num_hidden_layers"),
        ({"hidden_size": "96"}, "hidden_size"),
        ({"num_key_value_heads": 3}, "cannot share 3"),
        ({"num_experts_per_tok": 6}, "there are 5 experts"),
        ({"sliding_window": 0}, "sliding_window"),
        ({"rms_norm_eps": -1.0}, "rms_norm_eps"),
        ({"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4}}, "factor"),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 0}}, "RoPE parameters"),
        ({"rope_theta": 5.0}, "rope_theta is both 5.0 and 1000000.0"),
        ({"rope_scaling": {"type": "linear", "rope_type": "yarn"}}, "both 'linear' and 'yarn'"),
        ({"rope_scaling": {"type": "linear", "factor": -2.0}}, "RoPE parameters"),
        ({"num_hidden_layers": 3}, "lacks the tensors model.layers.2."),
        ({"vocab_size": 301}, "embed_tokens.weight has shape [300, 96]"),
    ],
)
def test_a_wrong_config(tiny, tmp_path, refused, config, message):
    refused(ValueError, message, copy(tiny("moe"), tmp_path, **config))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"kv_cache_dtype": "int2"},
            "'int2'; choose from auto, int8, fp8, fp8_e5m2, turboquant_k8v4",
        ),
        *(
            ({"kv_cache_dtype_skip_layers": [bad]}, "layers 0 to 1, sliding_window and full_atten")
            for bad in (2, -1, "2", "local", 0.5, True, None)
        ),
        ({"dtype": "int8"}, "choose from auto, bfloat16"),
        ({"device": "abacus"}, "unknown device 'abacus'"),
        ({"backend": "avx3"}, "unknown backend 'avx3'"),
        ({"op_backends": {"matmul": "reference"}}, "unknown op 'matmul'"),
        ({"max_model_len": 513}, "the model has 512 positions"),
        ({"max_num_seqs": 0}, "max_num_seqs"),
        ({"max_num_batched_tokens": 1.5}, "max_num_batched_tokens"),
        ({"enable_prefix_caching": "no"}, "enable_prefix_caching"),
        ({"kv_cache_memory_bytes": 100}, "needs 12,288 bytes"),
        ({"kv_cache_memory_bytes": 20_000, "max_model_len": 64}, "needs 24,576 bytes"),
    ],
)
def test_a_wrong_argument(tiny, tmp_path, refused, options, message):
    refused(ValueError, message, copy(tiny("dense"), tmp_path, without=["model.*"]), **options)


@pytest.mark.parametrize(
    ("config", "positions", "cause"),
    [
        ({"rope_scaling": {"type": "dynamic", "factor": 4.0}}, 512, "dynamic RoPE scaling"),
        ({"sliding_window": 40}, 40, "sliding_window for llama"),
        ({"dual_chunk_attention_config": {"chunk_size": 96, "local_size": 32}}, 64, "dual_chunk"),
    ],
)
def test_a_setting_that_acts_only_on_long_texts(tiny, tmp_path, refused, config, positions, cause):
    folder = copy(tiny("dense"), tmp_path, **config)
    assert model.Model(folder, Options()).plan.max_model_len == positions
    message = f"{positions} positions; beyond them, {cause}"
    refused(vk.UnsupportedError, message, folder, max_model_len=positions + 1)


def test_a_named_kernel_that_cannot_run(tiny, refused):
    options = {"dtype": "float32", "op_backends": {"attention": "portable"}}
    refused(vk.UnsupportedError, "cannot run attention", tiny("dense"), **options)


def test_too_little_memory(tiny, tmp_path, refused, monkeypatch):
    folder = copy(tiny("dense"), tmp_path, without=["model.*"])
    refused(MemoryError, "KV cache 1024.00 GiB", folder, kv_cache_memory_bytes=2**40)
    monkeypatch.setattr(placement, "available_memory", lambda: 2**18)
    refused(MemoryError, "256.00 KiB is free", folder)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_missing_file(tiny, tmp_path, refused, name):
    refused(FileNotFoundError, name, copy(tiny("dense"), tmp_path, without=[name]))


@pytest.mark.parametrize("kept", [0, 0.5])
@pytest.mark.parametrize(
    "name",
    [
        "config.json",
        "generation_config.json",
        "tokenizer.json",
        "tokenizer_config.json",
        "model.safetensors",
    ],
)
def test_a_cut_off_file(tiny, tmp_path, refused, name, kept):
    path = copy(tiny("dense"), tmp_path) / name
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept)])
    refused(ValueError, name, path.parent)


def test_a_shard_that_is_cut_off_missing_or_elsewhere(tmp_path, refused):
    build("llama").save_pretrained(tmp_path, max_shard_size="200KB")
    shard = sorted(tmp_path.glob("*.safetensors"))[-1]
    shard.write_bytes(shard.read_bytes()[:-1])
    refused(ValueError, f"{shard.name} is cut off", tmp_path)
    shard.unlink()
    refused(FileNotFoundError, f"{shard.name} is missing", tmp_path)
    index = {"weight_map": {NORM: "../other.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    refused(ValueError, "outside its folder", tmp_path)


@pytest.mark.parametrize(
    ("edit", "kind"),
    [
        (lambda tensors: tensors.pop(NORM), ValueError),
        (lambda tensors: tensors.update({NORM: torch.ones(95)}), ValueError),
        (lambda tensors: tensors.update({NORM: torch.ones(96).char()}), vk.UnsupportedError),
    ],
)
def test_a_wrong_tensor(tiny, tmp_path, refused, edit, kind):
    refused(kind, NORM, edit_tensors(copy(tiny("dense"), tmp_path), edit))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("model.sinks", 1),
        ("model.layers.0.self_attn.q_norm.weight", 1),
        ("model.layers.0.self_attn.q_proj.bias", 1),
        ("model.layers.0.self_attn.q_proj.lora_A.weight", 1),
        ("model.layers.0.self_attn.q_proj.weight_scale", 1),
        ("model.layers.0.self_attn.q_proj.g_idx", 0),
        ("model.layers.0.mlp.other.input_scale", 1),
        ("model.layers.0.mlp.other.bias", 0),
        ("model.layers.2.input_layernorm.weight", 1),
        ("lm_head.bias", 1),
    ],
)
def test_a_tensor_nobody_uses(tiny, tmp_path, refused, name, value):
    extra = {name: torch.full([96], float(value))}
    folder = edit_tensors(copy(tiny("dense"), tmp_path), lambda tensors: tensors.update(extra))
    refused(vk.UnsupportedError, f"has the tensor {name}, which", folder)


def test_tensors_that_are_known_to_be_harmless(tiny, tmp_path, llm):
    extra = {
        "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(12),
        "model.layers.0.self_attn.q_proj.bias": torch.zeros(96),
        "v_head.summary.weight": torch.ones(1, 96),
    }
    folder = edit_tensors(copy(tiny("dense"), tmp_path), lambda tensors: tensors.update(extra))
    assert generate(vk.LLM(folder), ["hi"])[0].outputs == generate(llm, ["hi"])[0].outputs
    assert not vk.notices()


@pytest.mark.parametrize("without", [[], ["config.json", "model.*"]])
def test_an_adapter(tiny, tmp_path, refused, without):
    folder = copy(tiny("dense"), tmp_path, without=without)
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    refused(vk.UnsupportedError, "has an adapter (adapter_config.json)", folder)


def test_a_weight_that_fp16_cannot_hold_is_named(tiny, tmp_path):
    folder = edit_tensors(copy(tiny("dense"), tmp_path), lambda t: t["lm_head.weight"].fill_(1e5))
    with pytest.raises(ValueError, match=r"lm_head\.weight has values too large"):
        vk.LLM(folder, dtype="float16")


def test_a_path_that_is_not_a_model_folder(tiny, tmp_path, refused):
    refused(FileNotFoundError, "is not a folder", tmp_path / "absent")
    refused(ValueError, "give the folder", tiny("dense") / "config.json")
    refused(ValueError, "a Hub name or a folder", "")


class TestHub:
    @pytest.fixture
    def serve(self, tiny, tmp_path, monkeypatch):
        """A Hub with one model. Fetching a name that starts with `failing` raises `error`."""
        snapshot, fetched = tmp_path / "0123abcd", []
        snapshot.mkdir()

        def start(failing=(), error=None):
            def download(repository, name, revision=None):
                assert revision == (None if name == "config.json" else snapshot.name)
                if name.startswith(failing):
                    raise error
                if not (tiny("dense") / name).exists():
                    raise errors.EntryNotFoundError(name)
                fetched.append(name)
                (snapshot / name).write_bytes((tiny("dense") / name).read_bytes())
                return str(snapshot / name)

            monkeypatch.setattr(hub, "hf_hub_download", download)
            monkeypatch.setattr(hub, "list_repo_files", lambda *_, **__: ["model.safetensors"])
            return fetched

        return start

    def test_a_model_is_fetched_from_one_revision_with_its_weights_last(self, serve, llm):
        fetched = serve()
        (result,) = generate(vk.LLM("some/model"), ["hi"])
        assert result.outputs == generate(llm, ["hi"])[0].outputs
        assert fetched[-1] == "model.safetensors" and "chat_template.jinja" in fetched

    def test_an_adapter(self, serve, refused, tmp_path, monkeypatch):
        fetched, download = serve(), hub.hf_hub_download

        def with_adapter(repository, name, revision=None):
            is_adapter = name == "adapter_config.json"
            return str(tmp_path / name) if is_adapter else download(repository, name, revision)

        monkeypatch.setattr(hub, "hf_hub_download", with_adapter)
        refused(vk.UnsupportedError, "some/model has an adapter", "some/model")
        assert fetched == ["config.json"]

    def test_an_unknown_name(self, serve, refused):
        serve("config", OSError("404: no such\nrepository"))
        refused(FileNotFoundError, "404: no such repository", "some/model")

    def test_a_download_that_breaks(self, serve, refused):
        serve("model.", RuntimeError("connection reset"))
        refused(OSError, "model.safetensors of some/model: connection reset", "some/model")

    def test_weights_that_are_not_cached_while_offline(self, serve, refused):
        serve("model.", errors.LocalEntryNotFoundError("offline"))
        refused(FileNotFoundError, "the Hub could not be reached", "some/model")

    @pytest.mark.parametrize("name", ["tokenizer_config.json", "generation_config.json"])
    def test_stop_tokens_that_are_not_cached_while_offline(self, serve, refused, name):
        serve(name, errors.LocalEntryNotFoundError("offline"))
        refused(FileNotFoundError, f"{name} of some/model is not cached", "some/model")

    def test_a_template_that_is_not_cached_while_offline(self, serve):
        serve("chat_template", errors.LocalEntryNotFoundError("offline"))
        with pytest.raises(ValueError, match="the Hub could not be reached"):
            vk.LLM("some/model").chat([{"role": "user", "content": "hi"}])


@pytest.mark.parametrize(
    ("prompt", "params", "message"),
    [
        ("", {}, "the prompt is empty"),
        ([], {}, "the prompt is empty"),
        (random_ids(64), {}, "it has 64 tokens"),
        ("z" * 100_000, {}, "it has 100,000 characters"),
        ("\ud800", {}, "not valid Unicode"),
        (None, {}, "a prompt must be a string"),
        ({"prompt": "a", "image": 1}, {}, "a prompt must be a string"),
        *(([bad], {}, "prompt_token_ids") for bad in (VOCAB, -1, 1.0)),
        ("a", {"logit_bias": {VOCAB: 1}}, "logit_bias"),
        ("a", {"stop_token_ids": [VOCAB]}, "stop_token_ids"),
        ("a", {"allowed_token_ids": [VOCAB]}, "allowed_token_ids"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_wrong_request_stops_its_call_before_any_runs(llm, monkeypatch, prompt, params, message):
    with monkeypatch.context() as patch, pytest.raises(ValueError, match=message):
        patch.setattr(llm._engine, "step", lambda: pytest.fail("a step ran"))
        generate(llm, ["fine", prompt], **params)
    assert_idle(llm)
    assert generate(llm, ["fine"])[0].finished


@pytest.mark.parametrize(
    "messages",
    [[], "hi", [{"content": "hi"}], [{"role": "user"}], [{"role": "user", "content": [{}]}]],
)
def test_wrong_messages(llm, messages):
    with pytest.raises(ValueError, match="message"):
        llm.chat(messages)


def test_wrong_params(llm):
    with pytest.raises(ValueError, match="2 prompts, but 1 sampling_params"):
        llm.generate(["a", "b"], [vk.SamplingParams()])
    with pytest.raises(ValueError, match="must be SamplingParams"):
        llm.generate("a", {"temperature": 0})
    with pytest.raises(ValueError, match="n must be 1 in a stream"):
        llm.stream("a", vk.SamplingParams(n=2))


def test_a_prompt_that_fitted_before_the_download(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(release, "at_hand", lambda source: False)
    opened = model.Model(copy(tiny("dense"), tmp_path, max_position_embeddings=4096), Options())
    prompt = opened.prompts().prompt({"prompt_token_ids": random_ids(4000)})
    free = opened.plan.weight_bytes + opened.plan.working_bytes + 2**20
    monkeypatch.setattr(placement, "available_memory", lambda: free)
    with pytest.raises(ValueError, match="the prompt is too long"):
        opened.load().request(prompt, None)
